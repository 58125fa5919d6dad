"""A program's own memory pools, whose segments it can list, unmap and map again.

A segment holds one tensor, at an address of its own, and is exactly as long. On the device a new
tensor takes any part of a dead one's segment. Here it takes the address only if the sizes are
equal, but it always takes the room over, so that a pool fills the device no sooner.
"""

import collections
import mmap
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sim_npu.device.memory.allocator import Arena, Block, Segment, block_size
from sim_npu.device.memory.lease import Ghost, Lease
from sim_npu.device.sanitizer.races import Uses
from sim_npu.device.sanitizer.sleeping import Slept
from sim_npu.device.tasks.ordering import Strand, Timeline
from sim_npu.tensor import Buffer, align_up
from sim_npu.tensor.borrowed import BorrowedBuffer
from sim_npu.tensor.buffer import POISON
from sim_npu.tensor.lazy import LazyMemory
from sim_npu.tensor.shadow import Mark

_LEAST_MAPPED = 1 << 20
"""Less poison than this is written out, since a process may have only so many mappings."""


class Handle(NamedTuple):
    device: int
    nbytes: int
    address: int
    token: int


class Plugged(NamedTuple):
    """The allocator behind a pool."""

    on_malloc: Callable[[Handle], object]
    on_free: Callable[[int], object]
    name_of: Callable[[int], str]
    """What the program calls the tensor at an address, if that can be told."""


class _Reserved(Arena):
    """That of one segment, which only its pool gives out again."""

    def give(self, block: Block) -> None:
        pass


class Mapped(Segment):
    """Its address stays its own while it sleeps, and after its tensor has died."""

    slept: Slept | None = None
    is_announced = is_live = False
    counted = 0
    """Its part of the device's reserved memory."""
    slept_live = False
    """Whether its tensor was alive when it was last put to sleep."""
    history = ""
    """Where its tensor was allocated, put to sleep and woken, if it has been."""
    tenant: Callable[[], Buffer | None]
    """Work that is queued or captured keeps the buffer of a dead tensor."""
    uses: Uses
    allocated_at = ""

    def __init__(self, pool: "UserPool", nbytes: int, stream: Strand) -> None:
        super().__init__(block_size(nbytes))
        self.pool, self.arena = pool, _Reserved(stream, small=False, in_graph=False)
        self._pages = LazyMemory(align_up(nbytes, mmap.PAGESIZE))
        self.bytes = self._pages.array[:nbytes]
        self.handle = Handle(pool.device, nbytes, self.bytes.ctypes.data, self.serial)

    def clear(self, start: int, stop: int, *, poison: bool) -> None:
        if stop - start >= _LEAST_MAPPED:
            self._pages.reset(start, stop, poison=poison)
        else:
            self.bytes[start:stop] = POISON if poison else 0

    def name(self) -> str:
        return self.pool.plugged.name_of(self.handle.address) if self.pool.plugged else ""

    def drop_pages(self) -> None:
        self._pages.reset(0, len(self._pages.array), poison=False)

    def vacancy(self, owner: Any) -> BorrowedBuffer:
        """Stands for a dead tensor's bytes, which can still be copied by their address."""
        buffer = BorrowedBuffer.of(self.bytes)
        buffer.owner, buffer.uses, buffer.freed_at = owner, self.uses, self.slept
        buffer.shadow.fill(Mark.POISON)
        buffer.shadow.origin = self.allocated_at
        return buffer

    def vacate(self, _: object) -> None:
        """Nothing can reach the last tensor's bytes any more. The collector calls this."""
        self.drop_pages()
        self.pool.vacant[self.arena.stream, self.handle.nbytes].append(self)


class SegmentLease(Lease):
    def __init__(self, segment: Mapped, buffer: Buffer, timeline: Timeline) -> None:
        super().__init__(segment.arena, (segment, 0, segment.size), buffer.uses, timeline)
        self.segment, self.clear = segment, segment.clear
        segment.tenant, segment.is_live = weakref.ref(buffer, segment.vacate), True
        segment.uses, segment.allocated_at = buffer.uses, buffer.shadow.allocated_at
        segment.history = ""

    @property
    def bytes(self) -> np.ndarray:
        return self.segment.bytes

    def announce(self) -> None:
        """Tells the pool's allocator of the segment, if that is new."""
        if (plugged := self.segment.pool.plugged) and not self.segment.is_announced:
            plugged.on_malloc(self.segment.handle)
        self.segment.is_announced = True

    def end(self, now: int) -> list[Ghost]:
        self.segment.is_live = False
        if not self.segment.slept:
            self.segment.pool.spare[self.segment] = None
        return super().end(now)


class UserPool:
    """One device's part of a pool. Change it only under the lock of that device's memory."""

    is_dropped = False
    """Whether the program has let go of it, so that no tensor will join it again."""

    def __init__(self, device: int, plugged: Plugged | None, *, use_on_oom: bool) -> None:
        self.device, self.plugged, self.use_on_oom = device, plugged, use_on_oom
        self.segments: dict[int, Mapped] = {}
        """By their addresses."""
        self.spare: dict[Mapped, None] = {}
        """Those of dead tensors that are mapped and counted. The collector adds to it."""
        self.vacant: dict[tuple[Strand, int], list[Mapped]] = collections.defaultdict(list)
        """Those whose addresses can be given out again, by their stream and size."""

    def take_vacant(self, stream: Strand, nbytes: int) -> Mapped | None:
        vacant = self.vacant.get((stream, nbytes))
        while vacant:
            segment = vacant.pop()
            if not segment.slept and self.segments.get(segment.handle.address) is segment:
                self.spare.pop(segment, None)
                return segment
        return None

    def dead(self) -> list[Mapped]:
        """Those that are mapped. An allocator may yet wake the others, and so they stay."""
        return [x for x in self.segments.copy().values() if not (x.is_live or x.slept)]
