"""PyTorch's caching allocator, as addresses alone: which tensor would lie where, and after which.

The model gives the device's memory figures, and tells the sanitizer which tensors would share
memory. Only in a graph pool do they really share it.
"""

import bisect
import collections
import itertools
import weakref
from typing import Any

from sim_npu.device.streams.queues import Pool
from sim_npu.device.tasks.ordering import Strand
from sim_npu.tensor import align_up

GRAIN = 512
_MIB = 1 << 20
_serials = itertools.count()


def block_size(nbytes: int) -> int:
    return (nbytes + 32 + GRAIN - 1) // GRAIN * GRAIN


def segment_size(block: int) -> int:
    if block <= _MIB:
        return 2 * _MIB
    return 20 * _MIB if block < 10 * _MIB else align_up(block, 2 * _MIB)


class Segment:
    """What the allocator takes from the device at once."""

    def __init__(self, size: int) -> None:
        self.size, self.serial = size, next(_serials)
        self.stops: dict[int, int] = {}
        """Where each free range stops, by its start."""
        self.starts: dict[int, int] = {}
        """The reverse."""
        self.contents: Any = None
        """Its bytes and who wrote them, in a graph pool."""
        self.ghosts: dict[int, Any] = {}
        """The sanitizer's notes on ranges that dropped tensors had, by their start."""
        self.overdue: list[Any] = []
        """The leases that have ended since work began to be held back."""


Block = tuple[Segment, int, int]
"""With its start and stop."""


class Arena:
    """The free memory of one stream, for either small or large blocks."""

    def __init__(self, stream: Strand, *, small: bool, in_graph: bool) -> None:
        self.stream, self.in_graph = stream, in_graph
        self.abandoned = False
        """Whether its stream or pool is gone, so that nothing will come from it again."""
        self._least_spare = GRAIN if small else _MIB + 1
        self._free: list[tuple[int, int, int, Segment]] = []

    def take(self, size: int) -> Block | None:
        """The best fit. What would be left over goes with it, if that is too little to use."""
        free = self._free
        if not free or free[-1][0] < size:
            return None
        room, serial, start, segment = free.pop(bisect.bisect_left(free, (size,)))
        stop, cut = start + room, start + size
        del segment.stops[start], segment.starts[stop]
        if room - size < self._least_spare:
            return segment, start, stop
        segment.stops[cut], segment.starts[stop] = stop, cut
        bisect.insort(free, (stop - cut, serial, cut, segment))
        return segment, start, cut

    def give(self, block: Block) -> None:
        segment, start, stop = block
        if start in segment.starts:
            self._remove(segment, start := segment.starts[start])
        if stop in segment.stops:
            stop = self._remove(segment, stop)
        segment.stops[start], segment.starts[stop] = stop, start
        bisect.insort(self._free, (stop - start, segment.serial, start, segment))

    def trim(self) -> int:
        """Gives up the segments that are wholly free, and returns their bytes."""
        before = sum(room for room, *_ in self._free)
        self._free = [each for each in self._free if each[0] < each[-1].size]
        return before - sum(room for room, *_ in self._free)

    def segments(self) -> set[Segment]:
        """Those that have a free range."""
        return {each[-1] for each in self._free}

    def _remove(self, segment: Segment, start: int) -> int:
        stop = segment.stops[start]
        del segment.stops[start], segment.starts[stop]
        del self._free[bisect.bisect_left(self._free, (stop - start, segment.serial, start))]
        return stop


class Cache:
    """The arenas of one device. `reserved` is the bytes of their segments."""

    def __init__(self) -> None:
        self.reserved = 0
        self.returned: collections.deque[tuple[Arena, Block | None, list[Any]]] = (
            collections.deque()
        )
        """The collector may run in the middle of anything, so it only leaves word here, of a
        block and its ghosts."""
        self._pools: weakref.WeakKeyDictionary[Pool, list[Arena]] = weakref.WeakKeyDictionary()

    def arena(self, pool: Pool, stream: Strand, size: int) -> Arena:
        if self.returned:
            self.settle()
        if (key := (stream, size <= _MIB)) not in pool.arenas:
            arena = pool.arenas[key] = Arena(stream, small=key[1], in_graph=pool.of_graphs)
            self._pools.setdefault(pool, []).append(arena)
            weakref.finalize(pool, _abandon, arena, self.returned).atexit = False
        return pool.arenas[key]

    def grow(self, arena: Arena, size: int) -> Block:
        segment = Segment(segment_size(size))
        self.reserved += segment.size
        arena.give((segment, 0, segment.size))
        block = arena.take(size)
        assert block is not None, "A segment holds the block that it was made for."
        return block

    def spare(self) -> dict[Segment, Arena]:
        self.settle()
        arenas = [each for pool in [*self._pools.values()] for each in pool]
        return {segment: each for each in arenas for segment in each.segments()}

    def trim(self) -> None:
        self.settle()
        for arenas in list(self._pools.values()):
            self.reserved -= sum(arena.trim() for arena in arenas if not arena.in_graph)

    def settle(self) -> None:
        while self.returned:
            arena, block, ghosts = self.returned.popleft()
            if block:
                _leave(block[0].ghosts, ghosts)
                arena.give(block)
            if arena.abandoned:
                self.reserved -= arena.trim()


def _leave(notes: dict[int, Any], ghosts: list[Any]) -> None:
    """Each starts with its range. It replaces an earlier one, as far as it reaches."""
    for ghost in ghosts:
        start, stop = ghost[:2]
        if start in notes and stop < notes[start][1]:
            notes.setdefault(stop, (stop, *notes[start][1:]))
        notes[start] = ghost


def _abandon(arena: Arena, returned: collections.deque[Any]) -> None:
    arena.abandoned = True
    returned.append((arena, None, []))
