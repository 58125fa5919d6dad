"""PyTorch's caching allocator, as addresses alone: which tensor would lie where, and after which.

The bytes of every tensor are its own here. The model gives the device's memory figures, and tells
the sanitizer which tensors would share memory.
"""

import bisect
import collections
import itertools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from sim_npu.device.tasks.ordering import Strand
from sim_npu.tensor import align_up

GRAIN = 512
_MIB = 1 << 20
_GHOSTS = 64
"""Kept for each arena. Forgetting the oldest can only miss a race."""
_serials = itertools.count()


def block_size(nbytes: int) -> int:
    return align_up(nbytes + 32, GRAIN)


def segment_size(block: int) -> int:
    if block <= _MIB:
        return 2 * _MIB
    return 20 * _MIB if block < 10 * _MIB else align_up(block, 2 * _MIB)


class Pool:
    """The memory of the graphs that share it. It is kept from other work while any is alive."""


class Segment:
    """What the allocator takes from the device at once."""

    def __init__(self, size: int) -> None:
        self.size, self.serial = size, next(_serials)
        self.stops: dict[int, int] = {}
        """Where each free range stops, by its start."""
        self.starts: dict[int, int] = {}
        """The reverse."""
        self.writers: Any = None
        """The sanitizer's notes, in a graph pool."""


class Block(NamedTuple):
    segment: Segment
    start: int
    stop: int

    def overlaps(self, other: "Block") -> bool:
        return self.segment is other.segment and other.start < self.stop and self.start < other.stop


class Arena:
    """The free memory of one stream, for either small or large blocks."""

    def __init__(self, stream: Strand, *, small: bool, in_graph: bool) -> None:
        self.stream, self.in_graph = stream, in_graph
        self.abandoned = False
        """Whether its stream or pool is gone, so that nothing will come from it again."""
        self.ghosts: collections.deque[Any] = collections.deque(maxlen=_GHOSTS)
        """The sanitizer's notes on free blocks that another stream may still be using."""
        self._least_spare = GRAIN if small else _MIB + 1
        self._free: list[tuple[int, int, int, Segment]] = []

    def take(self, size: int) -> Block | None:
        """The best fit. What would be left over goes with it, if that is too little to use."""
        index = bisect.bisect_left(self._free, (size,))
        if index == len(self._free):
            return None
        room, _, start, segment = self._free[index]
        self._remove(segment, start)
        if room - size < self._least_spare:
            return Block(segment, start, start + room)
        self.give(Block(segment, start + size, start + room))
        return Block(segment, start, start + size)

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

    def _remove(self, segment: Segment, start: int) -> int:
        stop = segment.stops.pop(start)
        del segment.starts[stop]
        del self._free[bisect.bisect_left(self._free, (stop - start, segment.serial, start))]
        return stop


class Cache:
    """The arenas of one device. `reserved` is the bytes of their segments."""

    def __init__(self) -> None:
        self.reserved = 0
        self.returned: collections.deque[tuple[Arena, Block | None]] = collections.deque()
        """The collector may run in the middle of anything, so it only leaves word here."""
        self._arenas: weakref.WeakKeyDictionary[Any, dict[Any, Arena]] = weakref.WeakKeyDictionary()

    def arena(self, owner: object, stream: Strand, size: int) -> Arena:
        """`owner` is a `Pool`, or else the stream, and its arenas last as long as it does."""
        self._settle()
        if (arenas := self._arenas.get(owner)) is None:
            arenas = self._arenas[owner] = {}
            weakref.finalize(owner, _abandon, arenas.values(), self.returned).atexit = False
        if (key := (stream, size <= _MIB)) not in arenas:
            arenas[key] = Arena(stream, small=key[1], in_graph=isinstance(owner, Pool))
        return arenas[key]

    def grow(self, arena: Arena, size: int) -> Block:
        segment = Segment(segment_size(size))
        self.reserved += segment.size
        arena.give(Block(segment, 0, segment.size))
        block = arena.take(size)
        assert block is not None, "A segment holds the block that it was made for."
        return block

    def trim(self) -> None:
        self._settle()
        for arenas in list(self._arenas.values()):
            self.reserved -= sum(arena.trim() for arena in arenas.values() if not arena.in_graph)

    def _settle(self) -> None:
        while self.returned:
            arena, block = self.returned.popleft()
            if block:
                arena.give(block)
            if arena.abandoned:
                self.reserved -= arena.trim()


def _abandon(arenas: Iterable[Arena], returned: collections.deque[Any]) -> None:
    for arena in arenas:
        arena.abandoned = True
        returned.append((arena, None))
