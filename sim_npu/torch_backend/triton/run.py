"""One run of a compiled kernel: the memory that it works in, and what it is found to have done."""

import contextlib
import ctypes
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from sim_npu.device.tasks import task
from sim_npu.device.tasks.task import Operand
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import pinning
from sim_npu.torch_backend.tensors import awaited, transfers
from sim_npu.torch_backend.tensors.addresses import AddressSpace
from sim_npu.torch_backend.triton import checks, uses
from sim_npu.torch_backend.triton.compiler.machine import Program
from sim_npu.torch_backend.triton.compiler.shared import (
    BUCKETS,
    PAGE,
    PAGE_ROOM,
    POISON,
    SLACK,
    Entry,
    Event,
    State,
)
from sim_npu.torch_backend.triton.events import Listener
from sim_npu.torch_backend.triton.regions import Region

_MOST_KEPT = 128 << 20
"""Bytes of working memory that stay for the next run."""
_BATCH = 1 << 16
"""How many of the ledger's rows are collected at once."""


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
        self.values, self.taints, self.rows = _Memory(), _Memory(), _Memory(_BATCH * 4 * 8)

    @property
    def nbytes(self) -> int:
        return sum([len(each.array) for each in vars(self).values()])


class _Spare(backend.State):
    """A run takes one of these, so that threads share none."""

    lasting = True

    def __init__(self) -> None:
        self.workspaces: list[_Workspace] = []


class Run:
    def __init__(
        self, name: str, program: Program, regions: Sequence[Region], moment: int, *, debug: bool
    ) -> None:
        """The first of the `regions` is the empty one."""
        self._program, self._regions, self._state = program, list(regions), State()
        self._listener = Listener(
            name, program.interface.sites, self._regions, self._state, debug=debug
        )
        self._entries = (Entry * len(regions))(*map(Region.entry, regions))
        self._moment = moment
        self._space: AddressSpace | None = None
        self._pinned: list[int] = []
        """The numbers of those regions. The kernel may change them until `_changing` is closed."""
        self._changing = contextlib.ExitStack()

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
            for number, region in enumerate(self._regions):
                if region.nbytes and not region.buffer:
                    self._reach_host(number, region)
            self._program.run(words, ctypes.addressof(state), *scratch)
        finally:
            footprints = self._mark()
            if self._pinned:
                self._changing.close()
            if state.tainted:
                work.taints.array[: interface.taints] = 0
            if work.nbytes <= _MOST_KEPT:
                backend.state(_Spare).workspaces.append(work)
        operands, sanitizer = self._operands(footprints), backend.device().sanitizer
        sanitizer.report([*self._listener.findings.values()])
        if self._listener.hang:
            raise sanitizer.fatal(self._listener.hang)
        if self._pinned and sanitizer.checks:
            self._check_pinned(footprints)
        return operands

    def _reach_host(self, number: int, region: Region) -> None:
        """The device looks at each pointer that it is given, even if the kernel does not use it."""
        if pinning.is_pinned(region.storage):
            host = transfers.bytes_of(region.storage, 0, region.nbytes)
            self._changing.enter_context(transfers.changing(host))
            self._pinned.append(number)
        else:
            name = region.name()
            self._listener.find(checks.PAGEABLE, name, f"uses {name}, which is on the host")

    def _hear(self, event: int, site: int, first: int, second: int) -> None:
        state = self._state
        if event == Event.GROW:
            self._grow()
        elif event == Event.FIND:
            state.found = self._find(first)
        elif event != Event.POLL:
            self._listener.hear(Event(event), site, first, second)

    def _grow(self) -> None:
        """In few steps, since room costs nothing until it is used, but each step copies."""
        state, every = self._state, sum([each.nbytes // PAGE + 1 for each in self._regions])
        state.page_room = min(16 * state.page_room, max(every, 2 * state.page_room))
        state.pages = self._work.pages.at_least(state.page_room * PAGE_ROOM)

    def _find(self, address: int) -> int:
        """The number of the tensor that has this address, or else of one whose padding has."""
        self._space = self._space or AddressSpace(self._moment)
        if (place := self._space.find(address)) is None:
            padded = (n for n, x in enumerate(self._regions) if x.start <= address < x.limit)
            return next(padded, 0)
        region = Region.at(place)
        if (number := len(self._regions)) == len(self._entries):
            self._entries = (Entry * (2 * number))(*self._entries)
        if not region.buffer:
            self._reach_host(number, region)
        self._regions.append(region)
        self._entries[number] = region.entry()
        self._state.regions, self._state.region_count = ctypes.addressof(self._entries), number + 1
        return number

    def _collect(self, first: int, stop: int) -> int:
        """Counts the rows of these pages of the ledger, and puts a batch in the workspace."""
        state, work = self._state, self._work
        state.pages = work.pages.address + (first - 1) * PAGE_ROOM
        state.page_count = 1 + stop - first
        return self._program.collect(ctypes.addressof(state), work.rows.address, _BATCH)

    def _rows(self, count: int) -> np.ndarray:
        return np.ndarray((count, 4), np.int64, self._work.rows.array)

    def _batches(self, first: int, stop: int, count: int) -> Iterator[np.ndarray]:
        """Of pages that have just been collected. Each batch takes the place of the last."""
        if count <= _BATCH:
            yield self._rows(count)
            return
        edges = np.linspace(first, stop, count // _BATCH + 3, dtype=int).tolist()
        for part in itertools.pairwise(edges):
            yield from self._batches(*part, self._collect(*part))

    def _mark(self) -> uses.Footprints:
        """Marks what the kernel has stored, and empties the ledger."""
        stop, entries = self._state.page_count, self._entries
        if (count := self._collect(1, stop)) > uses.FEW_ROWS:
            return uses.gathered(self._batches(1, stop, count), self._regions, entries)
        rows = self._rows(count).copy()
        for number, region in enumerate(self._regions):
            if entries[number].uses & uses.STORES:
                uses.mark(rows, number, region, entries[number])
        return uses.shared(rows)

    def _operands(self, footprints: uses.Footprints) -> list[Operand]:
        """Writes come first, or a graph's pool would take them for another's data."""
        writes, reads, origins = [], [], []
        for number, region in enumerate(self._regions):
            if (buffer := region.buffer) is None or not (used := self._entries[number].uses):
                continue
            if region.tiled:
                name = region.name()
                self._listener.find(checks.TILED, name, f"uses {name}, which is in the NZ format")
            if used & uses.LOADS:
                reads.append(Operand(buffer, task.READ, footprints(number, uses.LOADS)))
            if used & uses.STORES:
                writes.append(Operand(buffer, task.WRITE, footprints(number, uses.STORES)))
            if used & POISON:
                origins.append((buffer.shadow, self._listener.origin(self._entries[number].taint)))
        for shadow, origin in origins:
            shadow.origin = origin
        return writes + reads

    def _check_pinned(self, footprints: uses.Footprints) -> None:
        scheduler = backend.stream().scheduler
        for flags, number in itertools.product((uses.STORES, uses.LOADS), self._pinned):
            if self._entries[number].uses & flags:
                region, writes = self._regions[number], flags == uses.STORES
                rows = footprints(number, flags)
                transfers.kernel_used(scheduler, region.storage, rows, writes=writes)
                if writes:
                    awaited.watch(*region.users)
