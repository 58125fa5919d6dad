"""Turns what a running kernel reports into findings and printed lines."""

import ctypes
from collections.abc import Sequence

import numpy as np

from sim_npu.device.sanitizer.operands import OVERWRITTEN, POISONED_INDEX, Reuse, uninitialised
from sim_npu.errors import Check, Finding
from sim_npu.torch_backend.triton import checks
from sim_npu.torch_backend.triton.compiler.numbers import FLOATS
from sim_npu.torch_backend.triton.compiler.shared import (
    ADDRESS,
    EARLIER,
    SITES,
    STRAY,
    TAG,
    UPDATED,
    WRITTEN,
    Entry,
    Event,
    Site,
    State,
)
from sim_npu.torch_backend.triton.regions import Region


class Listener:
    """For one run. `regions` is by number, and grows as the kernel reaches more."""

    def __init__(
        self,
        kernel: str,
        sites: Sequence[Site],
        regions: Sequence[Region],
        state: State,
        *,
        debug: bool,
    ) -> None:
        self._kernel, self._sites, self._regions = kernel, sites, regions
        self._state, self._debug = state, debug
        self._strays: dict[int, str] = {}
        """By the site in a taint, what the kernel did there."""
        self.findings: dict[tuple[str, str], Finding] = {}
        self.hang: Finding | None = None

    def hear(self, event: Event, number: int, first: int, second: int) -> None:
        site = self._sites[number]
        deed = f"{site.verb} at {site.place}"
        match event:
            case Event.PRINT:
                self._print(site, first)
            case Event.OUTSIDE | Event.PADDING:
                what = self._stray(site, first, second)
                self._strays.setdefault(number % SITES, what)
                if event == Event.OUTSIDE:
                    check = checks.STRAY_LOAD if site.verb == "loads" else checks.STRAY_STORE
                    self.find(check, site.place, what)
            case Event.OUTSIDE_BLOCK:
                what = f"{deed} outside its block, in {self._program}"
                self._strays.setdefault(number % SITES, what)
                if site.verb == "inserts":
                    self.find(checks.STRAY_SLICE, site.place, what)
            case Event.STRAY_STORED:
                what = f"{self._strays[first % SITES]}, and stores the outcome at {site.place}"
                self.find(checks.STRAY_VALUE, site.place, what)
            case Event.TAINTED_ADDRESS:
                self._tainted(site, f"{deed} by an address", first)
            case Event.TAINTED_CHOICE:
                how = "under a mask" if site.verb in ("stores", "updates") else "by a value"
                self._tainted(site, f"{deed} {how}", first)
            case Event.RACE:
                self._race(site, first, second >> EARLIER)
            case Event.STUCK:
                self._state.stop = 1
                what = f"has a loop at {site.place} that {site.verb}, in {self._program}"
                self.hang = checks.STUCK.finding(f"Triton kernel {self._kernel} {what}")
            case Event.ASSERTION:
                check = checks.ASSERTION if self._debug else checks.IGNORED_ASSERTION
                what = f"fails the assertion at {site.place}, in {self._program}"
                self.find(check, site.place, f"{what}: {site.text}" if site.text else what)

    def find(self, check: Check, place: str, what: str) -> None:
        finding = check.finding(f"Triton kernel {self._kernel} {what}")
        self.findings.setdefault((check.name, place), finding)

    def origin(self, taint: int) -> str:
        """Where the poison with this taint was allocated, if that is known."""
        entries = ctypes.cast(self._state.regions, ctypes.POINTER(Entry))
        for _ in self._regions:  # Poison may have been stored and loaded again, even in a circle.
            if taint < STRAY and entries[taint].taint:
                taint = entries[taint].taint
        buffer = self._regions[taint].buffer if taint < STRAY else None
        return buffer.shadow.origin if buffer else ""

    @property
    def _program(self) -> str:
        return f"program {[self._state.x, self._state.y, self._state.z]}"

    def _element(self, site: Site, pointer: int) -> tuple[Region, str]:
        region, size = self._regions[pointer >> TAG], site.type.itemsize
        offset = ((pointer & ADDRESS) - region.start + (1 << TAG - 1) & ADDRESS) - (1 << TAG - 1)
        return region, f"element {offset // size} of {region.nbytes // size}"

    def _stray(self, site: Site, pointer: int, count: int) -> str:
        if pointer >> TAG:
            region, element = self._element(site, pointer)
            where = f"the storage of {region.name('and')} ({element}"
        else:
            where = f"every live tensor (address {pointer:#x}"
        lanes = f"{count} element{'s' * (count > 1)}"
        return f"{site.verb} {lanes} at {site.place} outside {where}, in {self._program})"

    def _tainted(self, site: Site, deed: str, taint: int) -> None:
        if taint >= STRAY:
            what = f"{self._strays[taint % SITES]}, and {deed} that comes from it"
            return self.find(checks.STRAY_VALUE, site.place, what)
        origin = self.origin(taint)
        check = OVERWRITTEN if isinstance(origin, Reuse) else POISONED_INDEX
        self.find(check, site.place, f"{deed} that comes from {uninitialised(origin)}")

    def _race(self, site: Site, pointer: int, earlier: int) -> None:
        region, element = self._element(site, pointer)
        if earlier & WRITTEN:
            other = "stores another value" if site.verb == "stores" else "stores"
        else:
            other = "uses an atomic operation" if earlier & UPDATED else "loads"
        what = f"{site.verb} {region.name()} ({element}) at {site.place} in {self._program}"
        self.find(checks.RACE, site.place, f"{what}, where another program {other}")

    def _print(self, site: Site, address: int) -> None:
        """A line for each lane, as upstream Triton prints on a GPU."""
        type, start = site.type, f"pid ({self._state.x}, {self._state.y}, {self._state.z})"
        if not type.lanes:
            return print(f"{start}{site.text}")
        bits = np.frombuffer(
            ctypes.string_at(address, type.lanes * type.itemsize), f"u{type.itemsize}"
        )
        if type.is_pointer or site.style == "hex":
            bits = bits & ADDRESS if type.is_pointer else bits
            texts = [f"{each:#0{2 + 2 * type.itemsize}x}" for each in bits.tolist()]
        elif type.is_float:
            texts = [f"{each:f}" for each in bits.view(FLOATS[type.element]).astype(float)]
        else:
            texts = [*map(str, bits.view(f"i{type.itemsize}") if site.style == "signed" else bits)]
        for index, text in zip(np.ndindex(type.shape), texts, strict=True):
            print(f"{start} idx ({', '.join(map(str, index))}){site.text}{text}")
