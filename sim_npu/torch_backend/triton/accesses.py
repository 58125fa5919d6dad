"""What one run of a kernel touches. The interpreter follows raw addresses, so each is checked."""

import collections
import functools
import sys
from collections.abc import Sequence
from types import FrameType

import numpy as np

from sim_npu.device.sanitizer.operands import OVERWRITTEN, POISONED_INDEX, Reuse, uninitialised
from sim_npu.errors import Check, Finding
from sim_npu.tensor.shadow import Mark
from sim_npu.torch_backend.triton.checks import PAGEABLE, STRAY_LOAD, STRAY_STORE, STRAY_VALUE
from sim_npu.torch_backend.triton.regions import AddressSpace, Region, Touched


def _kernel_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("sim_npu", "triton"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


class Accesses:
    def __init__(self, kernel: str, arguments: Sequence[Region]) -> None:
        self._kernel, self._arguments = kernel, arguments
        self.read: dict[Region, Touched] = collections.defaultdict(Touched)
        self.written: dict[Region, Touched] = collections.defaultdict(Touched)
        self.nbytes = 0
        self._marked: list[tuple[Region, int]] = []
        """The regions of the last access that have a shadow, each with its elements' size."""
        self._unmarked: dict[Region, Touched] = collections.defaultdict(Touched)
        """Clean stores are marked late and together, which keeps the shadow coarse."""
        self._origin = ""
        self._findings: dict[tuple[str, str], Finding] = {}
        self._program: tuple[int, ...] = ()
        self._stray_float: tuple[str, str] | None = None
        """Where this program first loaded floats from outside a tensor, and what it did there."""

    @functools.cached_property
    def _space(self) -> AddressSpace:
        return AddressSpace(self._arguments)

    def start_program(self, program: tuple[int, ...]) -> None:
        self._program, self._stray_float = program, None

    def admit(
        self,
        addresses: np.ndarray,
        mask: np.ndarray,
        origin: Region | None,
        dtype: np.dtype,
        *,
        writes: bool,
    ) -> np.ndarray | None:
        """Notes an access. Returns the lanes that stray and must be left out, if there are any.

        A pointer must stay inside its `origin`, the argument that it was computed from. One with
        no origin was made from an integer, and may point into any tensor.
        """
        live, size, self._marked = addresses[mask], dtype.itemsize, []
        if not live.size:
            return None
        low, high = (live.item(),) * 2 if live.size == 1 else (int(live.min()), int(live.max()))
        region = origin or self._space.find(low)
        if region and region.start <= low and high + size <= region.stop:
            self._note(region, live, size, writes)
            return None
        stray = mask.copy()
        for each in [origin] if origin else self._regions_under(live):
            inside = stray & (addresses >= each.start) & (addresses <= max(each.stop - size, 0))
            if each.stop - each.start >= size and inside.any():
                self._note(each, addresses[inside], size, writes)
                stray &= ~inside
        if not stray.any():
            return None
        self._report(addresses[stray], origin, dtype, writes)
        return stray

    def check_stored(self, values: np.ndarray, mask: np.ndarray) -> None:
        """A stray load gives NaN. If that is then stored, the kernel did not discard those lanes.

        Its sign bit is clear, which tells it from the NaN of uninitialised memory.
        """
        if not self._stray_float or values.dtype.kind in "biu":
            return
        if (mask & np.isnan(values) & ~np.signbit(values)).any():
            line, what = self._stray_float
            self._findings.pop((STRAY_LOAD.name, line), None)
            self._find(STRAY_VALUE, line, f"{what}, and stores the outcome at {_kernel_line()}")

    def poison_at(self, addresses: np.ndarray, live: np.ndarray) -> np.ndarray | None:
        """Which lanes of the access that was last admitted hold poison, if any does."""
        poison = None
        for region, size in self._marked:
            if (shadow := region.shadow).may_hold & Mark.POISON:
                self.settle(region)
                inside = live & region.contains(addresses)
                at = (addresses[inside] - region.start).astype(np.int64) // size
                if (found := shadow.read(size, at) & Mark.POISON != 0).any():
                    poison = np.zeros(live.shape, bool) if poison is None else poison
                    poison[inside], self._origin = found, shadow.origin
        return poison

    def mark(self, addresses: np.ndarray, live: np.ndarray, poison: np.ndarray | None) -> None:
        """Notes what the access that was last admitted has stored."""
        for region, size in self._marked:
            if poison is None and not region.shadow.may_hold:
                continue
            inside = live & region.contains(addresses)
            self._unmarked[region].add(addresses[inside], size)
            if poison is not None and (inside := inside & poison).any():
                self.settle(region)
                self._unmarked[region].add(addresses[inside], size)
                self.settle(region, Mark.POISON)
                region.shadow.origin = self._origin

    def settle(self, region: Region, mark: int = Mark.WRITTEN) -> None:
        if stores := self._unmarked.pop(region, None):
            for start, stop in np.transpose(stores.within(region).spans).tolist():
                region.shadow.fill_range(start, stop, mark)

    def report_poison(self, what: str) -> None:
        line, source = _kernel_line(), uninitialised(self._origin)
        check = OVERWRITTEN if isinstance(self._origin, Reuse) else POISONED_INDEX
        self._find(check, line, f"{what} at {line} that comes from {source}")

    def findings(self) -> list[Finding]:
        for region in (*self.read, *self.written):
            if region.pageable:
                self._find(PAGEABLE, region.name, f"uses {region.name}, which is on the host")
        return list(self._findings.values())

    def _note(self, region: Region, addresses: np.ndarray, size: int, writes: bool) -> None:
        (self.written if writes else self.read)[region].add(addresses, size)
        self.nbytes += addresses.size * size
        if region.buffer:
            self._marked.append((region, size))

    def _regions_under(self, addresses: np.ndarray) -> list[Region]:
        ordered, regions, index = np.unique(addresses), [], 0
        while index < len(ordered):
            if region := self._space.find(int(ordered[index])):
                regions.append(region)
                index = int(np.searchsorted(ordered, np.uint64(region.stop)))
            else:
                index += 1
        return regions

    def _report(
        self, strays: np.ndarray, region: Region | None, dtype: np.dtype, writes: bool
    ) -> None:
        line, first = _kernel_line(), int(strays[0])
        if region:
            offset = (first - region.start + 2**63) % 2**64 - 2**63
            place = (
                f"outside the storage of {region.name} (element {offset // dtype.itemsize} of "
                f"{(region.stop - region.start) // dtype.itemsize}"
            )
        else:
            place = f"outside every live tensor (address {first:#x}"
        what = (
            f"{'stores' if writes else 'loads'} {len(strays)} element{'s' * (len(strays) > 1)} at "
            f"{line} {place}, in program {list(self._program)})"
        )
        if (STRAY_VALUE.name, line) not in self._findings:
            self._find(STRAY_STORE if writes else STRAY_LOAD, line, what)
        if not writes and dtype.kind not in "biu":
            self._stray_float = self._stray_float or (line, what)

    def _find(self, check: Check, place: str, what: str) -> None:
        finding = check.finding(f"Triton kernel {self._kernel} {what}")
        self._findings.setdefault((check.name, place), finding)
