"""One run of a compiled kernel: the memory that it works in, and what it is found to have done."""

import ctypes
import functools
from collections.abc import Sequence

import numpy as np

from sim_npu.device.tasks import task
from sim_npu.device.tasks.task import Operand
from sim_npu.tensor.footprint import Footprint
from sim_npu.tensor.shadow import Mark, Shadow
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.tensors import transfers
from sim_npu.torch_backend.triton import checks
from sim_npu.torch_backend.triton.compiler.machine import Program
from sim_npu.torch_backend.triton.compiler.shared import (
    BUCKETS,
    PAGE,
    PAGE_ROOM,
    POISON,
    READ,
    SLACK,
    UPDATED,
    WRITTEN,
    Entry,
    Event,
    State,
)
from sim_npu.torch_backend.triton.events import Listener
from sim_npu.torch_backend.triton.regions import AddressSpace, Region

_MOST_KEPT = 64 << 20
"""Bytes of working memory that stay for the next run."""
_FEW_RUNS = 16
_MOST_RUNS = 1 << 20
"""With more, small gaps between loads count as loaded, or strides would take gigabytes to note."""
_ROW = 4 * 8


class _Memory:
    """Bytes that grow, keep what they hold, and start as zeros."""

    def __init__(self, nbytes: int = 0) -> None:
        self.array = np.zeros(nbytes + SLACK, np.uint8)[:nbytes]
        self.address = self.array.ctypes.data

    def at_least(self, nbytes: int) -> int:
        if nbytes > len(self.array):
            old, self.array = self.array, _Memory(nbytes).array
            self.array[: len(old)], self.address = old, self.array.ctypes.data
        return self.address


class _Workspace:
    def __init__(self) -> None:
        self.buckets, self.pages = _Memory(4 * BUCKETS), _Memory(1024 * PAGE_ROOM)
        self.values, self.taints, self.rows = _Memory(), _Memory(), _Memory(1 << 16)

    @property
    def nbytes(self) -> int:
        return sum([len(each.array) for each in vars(self).values()])


class _Spare(backend.State):
    """A run takes one of these, so that threads share none."""

    lasting = True

    def __init__(self) -> None:
        self.workspaces: list[_Workspace] = []


def _runs(rows: np.ndarray, region: int, flags: int) -> tuple[np.ndarray, np.ndarray]:
    """The starts and lengths of a region's runs that have any of the `flags`."""
    rows = rows[(rows[:, 0] == region) & (rows[:, 3] & flags != 0)]
    return rows[:, 1], rows[:, 2] - rows[:, 1]


class Run:
    def __init__(
        self, name: str, program: Program, regions: Sequence[Region], *, debug: bool
    ) -> None:
        """The first of the `regions` is the empty one."""
        self._program, self._regions, self._state = program, list(regions), State()
        self._listener = Listener(
            name, program.interface.sites, self._regions, self._state, debug=debug
        )
        self._entries = (Entry * len(regions))(*map(Region.entry, regions))
        self._space: AddressSpace | None = None

    @property
    def moved(self) -> int:
        """Bytes."""
        return self._state.moved

    def execute(self, words: bytes) -> list[Operand]:
        """Runs the kernel, marks what it has stored, and reports. Returns what it has used."""
        try:
            self._work = work = backend.state(_Spare).workspaces.pop()
        except IndexError:
            self._work = work = _Workspace()
        state, interface, host = self._state, self._program.interface, self._hear
        state.host, state.poll_at = id(host), 1 << 20
        state.regions, state.region_count = ctypes.addressof(self._entries), len(self._regions)
        state.buckets, state.pages = work.buckets.address, work.pages.address
        state.page_count, state.page_room = 1, len(work.pages.array) // PAGE_ROOM
        scratch = work.values.at_least(interface.values), work.taints.at_least(interface.taints)
        try:
            self._program.run(words, ctypes.addressof(state), *scratch)
        finally:
            operands = self._settle(self._collect())
            if state.tainted:
                work.taints.array[: interface.taints] = 0
            if work.nbytes <= _MOST_KEPT:
                backend.state(_Spare).workspaces.append(work)
        sanitizer = backend.device().sanitizer
        sanitizer.report([*self._listener.findings.values()])
        if self._listener.hang:
            raise sanitizer.fatal(self._listener.hang)
        return operands

    def _hear(self, event: int, site: int, first: int, second: int) -> None:
        state = self._state
        if event == Event.GROW:
            state.pages = self._work.pages.at_least(2 * state.page_room * PAGE_ROOM)
            state.page_room *= 2
        elif event == Event.FIND:
            state.found = self._find(first)
        elif event != Event.POLL:
            self._listener.hear(Event(event), site, first, second)

    def _find(self, address: int) -> int:
        """The number of the tensor that has this address, or else of one whose padding has."""
        self._space = self._space or AddressSpace()
        if (region := self._space.find(address)) is None:
            padded = (n for n, x in enumerate(self._regions) if x.start <= address < x.limit)
            return next(padded, 0)
        if region.buffer is None:
            transfers.before_kernel(region.start)
        if (number := len(self._regions)) == len(self._entries):
            self._entries = (Entry * (2 * number))(*self._entries)
        self._regions.append(region)
        self._entries[number] = region.entry()
        self._state.regions, self._state.region_count = ctypes.addressof(self._entries), number + 1
        return number

    def _collect(self) -> np.ndarray:
        """A row for each run of bytes: its region, start, stop and flags."""
        rows, state, gap = self._work.rows, ctypes.addressof(self._state), 0
        while True:
            count = self._program.collect(state, rows.address, room := len(rows.array) // _ROW, gap)
            if count > _MOST_RUNS and not gap:
                gap = PAGE
            elif count > room:
                rows.at_least(count * _ROW)
            else:
                return rows.array[: count * _ROW].view(np.int64).reshape(-1, 4).copy()

    def _settle(self, rows: np.ndarray) -> list[Operand]:
        """Writes come first, or a graph's pool would take them for another's data."""
        writes, reads, origins = [], [], []
        for number, region in enumerate(self._regions):
            uses, find = self._entries[number].uses, self._listener.find
            if region.pageable and region.nbytes:  # The device looks at each pointer it is given.
                find(checks.PAGEABLE, region.name, f"uses {region.name}, which is on the host")
            if region.tiled and uses:
                find(checks.TILED, region.name, f"uses {region.name}, which is in the NZ format")
            if (buffer := region.buffer) is None or not uses:
                continue
            runs = functools.partial(_runs, rows, number)
            if uses & (READ | UPDATED):
                used = Footprint(functools.partial(runs, READ | UPDATED), len(rows))
                reads.append(Operand(buffer, task.READ, used))
            if uses & (WRITTEN | UPDATED):
                used = Footprint(functools.partial(runs, WRITTEN | UPDATED), len(rows))
                writes.append(Operand(buffer, task.WRITE, used))
                if buffer.shadow.may_hold:
                    _mark(buffer.shadow, used, Mark.WRITTEN)
            if uses & POISON:
                _mark(buffer.shadow, Footprint(functools.partial(runs, POISON)), Mark.POISON)
                origins.append((buffer.shadow, self._listener.origin(self._entries[number].taint)))
        for shadow, origin in origins:
            shadow.origin = origin
        return writes + reads


def _mark(shadow: Shadow, where: Footprint, mark: int) -> None:
    if len(where.spans[0]) > _FEW_RUNS:
        return shadow.write(*where.units(), mark)
    for start, stop in zip(*map(np.ndarray.tolist, where.spans), strict=True):
        shadow.fill_range(start, stop, mark)
