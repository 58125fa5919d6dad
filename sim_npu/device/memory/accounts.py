"""Accounting of device memory against the chip's capacity."""

import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from sim_npu._forks import freed_in_child
from sim_npu._units import format_bytes
from sim_npu.device.memory.allocator import Arena, Cache, Segment, block_size, segment_size
from sim_npu.device.memory.contents import Contents
from sim_npu.device.memory.lease import Lease
from sim_npu.device.memory.pools import PoolLease, occupant
from sim_npu.device.memory.segments import Mapped, SegmentLease, UserPool
from sim_npu.device.memory.user_pools import UserPools
from sim_npu.device.refusals import CAPACITY, EMPTY, FREE_FOREIGN, FREE_NULL
from sim_npu.device.sanitizer.sleeping import Slept
from sim_npu.device.streams.scheduler import Scheduler
from sim_npu.device.streams.stream import Stream
from sim_npu.device.tasks.copy import Copy
from sim_npu.errors import Check, LaunchError
from sim_npu.tensor import Buffer, align_up
from sim_npu.tensor.borrowed import BorrowedBuffer, PooledBuffer
from sim_npu.tensor.buffer import POISON
from sim_npu.tensor.card import new_buffer
from sim_npu.verdict.callers import caller

DOUBLE_FREE = Check("memory.double-free", "error", "A buffer is freed twice.", "Free it once.")
_B = TypeVar("_B", bound=Buffer)
_T = TypeVar("_T")


def _reserved(nbytes: int) -> int:
    return align_up(nbytes, 32) + 32


class Memory:
    """Hands out buffers, and takes their bytes back when one is freed or its last handle dropped.

    `in_use` and `peak` are in bytes, out of `capacity`. `reserved` and `peak_reserved` also count
    what PyTorch's allocator holds for later.
    """

    exhausted: type[LaunchError] = LaunchError
    """What a full device raises. A front end may put a subclass here that its users catch."""

    def __init__(
        self, capacity: int, jax_device: Callable[[], Any], scheduler: Scheduler, index: int = 0
    ) -> None:
        self.capacity, self.index = capacity, index
        self.allowed = capacity
        """The most that may be reserved, which a program can lower."""
        self.in_use = 0
        self.outside = 0
        """What the device's libraries hold, which no allocator counts, less the tensors that
        sleep, which PyTorch's allocator still counts."""
        self.on_release: list[Callable[[Buffer], None]] = []
        """Each is called with a live allocation just before it is put to sleep."""
        self.peak = self.peak_reserved = 0
        self.retries = self.refusals = 0
        """How often the cache was released to make room, and how often that did not help."""
        self._cache, self._lent = Cache(), 0
        # This is `finalize` at a third of its cost, which every tensor pays.
        self._claims: dict[weakref.ref[Any], Buffer] = {}
        self._unclaimed: weakref.WeakSet[Buffer] = weakref.WeakSet()
        """Dropped tensors that a weak reference or deferred work has kept."""
        self._pooled: weakref.WeakSet[Contents] = weakref.WeakSet()
        self._jax_device, self._scheduler = jax_device, scheduler
        self._releases: dict[int, weakref.finalize] = {}
        # Reentrant: the collector may release while we allocate.
        self._lock = freed_in_child(threading.RLock())
        self.user_pools = UserPools(self._cache, self._lock)

    @property
    def reserved(self) -> int:
        return min(self.in_use - self._lent + self._cache.reserved, self.capacity - self.outside)

    @property
    def taken(self) -> int:
        return self.reserved + self.outside

    def set_aside(self, nbytes: int) -> Callable[[], None]:
        """Takes memory for a library, and returns what gives it back."""
        with self._lock:
            self._make_room(nbytes, nbytes, limited=False)
            self.outside += nbytes
        return partial(self._give_back, nbytes)

    def _give_back(self, nbytes: int) -> None:
        with self._lock:
            self.outside -= nbytes

    def allocate(self, nbytes: int, *, fill: int = POISON) -> Buffer:
        origin = caller() if fill == POISON else ""
        return self.adopt(new_buffer(nbytes, self._jax_device(), fill=fill, origin=origin))

    def adopt(self, buffer: _B) -> _B:
        """Reserves for `buffer` what ACL would: its size rounded up to 32 bytes, and 32 more."""
        if buffer.nbytes <= 0:
            raise EMPTY.error(f"Cannot allocate {buffer.nbytes} bytes")
        reserved = _reserved(buffer.nbytes)
        with self._lock:
            self._make_room(reserved, buffer.nbytes)
            self._count("allocate", reserved)
            self.peak_reserved = max(self.peak_reserved, self.reserved)
            release = weakref.finalize(buffer, self._release, buffer.address, reserved)
            release.atexit = False
            self._releases[buffer.address] = release
        buffer.owner = self
        return buffer

    def lend(
        self, buffer: Buffer, stream: Stream, holder: object, pool: UserPool | None = None
    ) -> None:
        """Gives `buffer` a block while `holder` is alive: the pool's, graph's or stream's."""
        size, recording, cache = block_size(buffer.nbytes), stream.recording, self._cache
        timeline = self._scheduler.timeline
        with self._lock:
            if self.in_use + self.outside + size > self.capacity:
                self.check_room(buffer.nbytes)
            if pool:
                segment = self.user_pools.choose(buffer.nbytes, pool, stream.queue)
                self._reserve(segment.size, buffer.nbytes)
                self.user_pools.add(segment)
                buffer.lease = SegmentLease(segment, buffer, timeline)
            else:
                arena = cache.arena((recording or stream).pool, stream.queue, size)
                if (block := arena.take(size)) is None:
                    self._make_room(segment_size(size), buffer.nbytes)
                    block = cache.grow(arena, size)
                    self.peak_reserved = max(self.peak_reserved, self.reserved)
                if recording:
                    buffer.lease = PoolLease(arena, block, buffer, timeline)
                    self._pooled.add(block[0].contents)
                else:
                    buffer.lease = Lease(arena, block, buffer.uses, timeline)
                size = block[2] - block[1]
            self._lent += size
            self._count("allocate", size)
        self._claims[claim := weakref.ref(holder, self._take_back)] = buffer
        buffer.owner = self
        if not (recording or stream.open_group):  # Otherwise it is the recording's to keep.
            buffer.holder = claim

    def _take_back(self, holder: weakref.ref[Any]) -> None:
        buffer, scheduler = self._claims.pop(holder), self._scheduler
        lease = buffer.lease
        _, start, stop = block = lease.block
        forked = scheduler.capturing and [x for x in [*scheduler.capturing] if len(x.queues) > 1]
        if (lease.opener or lease.weakly_held) and not lease.in_pool:
            self._unclaimed.add(buffer)
        if lease.opener and scheduler.busy and not lease.in_pool:
            block[0].overdue.append(lease)
            scheduler.when_idle.add(block[0].overdue.clear)
        ghosts = lease.end(scheduler.submissions)
        if forked and lease.recorded:  # Nothing is known to finish before the capture does.
            forked[0].at_end.append(partial(self._cache.returned.append, (lease.arena, block, [])))
        else:
            self._cache.returned.append((lease.arena, block, ghosts))
        with self._lock:
            self._lent -= stop - start
            self._count("free", start - stop)

    def _reserve(self, needed: int, asked: int) -> None:
        self._make_room(needed, asked)
        self._cache.reserved += needed
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def put_to_sleep(self, segment: Mapped, slept: Slept) -> None:
        """A dead tensor's segment may never be woken, so the allocator stops counting it."""
        with self._lock:
            segment.slept, segment.slept_live = slept, segment.is_live
            segment.pool.spare.pop(segment, None)
            if segment.slept_live:
                self.outside -= segment.counted
            else:
                self._cache.reserved -= segment.counted

    def wake(self, segment: Mapped) -> None:
        with self._lock:
            if segment.slept_live:
                self.set_aside(segment.counted)
            else:
                self._reserve(segment.counted, segment.counted)
            segment.slept = None
            if not segment.is_live:
                segment.pool.spare[segment] = None

    def empty_cache(self) -> None:
        """A pool's allocator is told of what is freed here, and never by the collector."""
        with self._lock:
            self._trim(is_full=False)
            dead = self.user_pools.remove_dead()
        for each in dead:
            if each.pool.plugged and each.is_announced:
                each.pool.plugged.on_free(each.handle.address)

    def _trim(self, *, is_full: bool) -> None:
        self._cache.trim()
        self.user_pools.trim(is_full=is_full)

    def check_room(self, nbytes: int) -> None:
        """Refuses what could not fit however memory were laid out."""
        if self.in_use + self.outside + nbytes > self.capacity:
            self._make_room(nbytes, nbytes)

    def _make_room(self, needed: int, asked: int, *, limited: bool = True) -> None:
        room = self.capacity - self.outside
        if limited and self.allowed < self.capacity:
            room = min(room, self.allowed)
        if self.reserved + needed > room:
            self.retries += 1
            self._trim(is_full=True)
        if self.reserved + needed > room:
            expandable = "expandable_segments:True" in os.environ.get("PYTORCH_NPU_ALLOC_CONF", "")
            if expandable and self.in_use + needed <= room:  # Gaps are given back too.
                return
            self.refusals += 1
            limit = f" of the {format_bytes(self.allowed)} allowed" * (self.allowed < self.capacity)
            message = (
                "Out of device memory. "
                f"NPU out of memory. Tried to allocate {format_bytes(asked)} with "
                f"{format_bytes(self.in_use)} of {format_bytes(self.capacity)} in use and "
                f"{format_bytes(self.reserved)} reserved{limit}. {CAPACITY.fix}"
            )
            raise self.exhausted(message, CAPACITY.status, CAPACITY.phase, CAPACITY.name)

    def free(self, buffer: Buffer | None) -> None:
        if buffer is None:
            raise FREE_NULL.error("Cannot free a tensor that has no device buffer")
        if buffer.freed_at is not None:
            problem = f"A buffer is freed at {caller()}, but was at {buffer.freed_at}"
            return self._scheduler.sanitizer.report([DOUBLE_FREE.finding(problem)])
        if buffer.address not in self._releases:
            raise FREE_FOREIGN.error("Cannot free a buffer that this device did not allocate")
        buffer.freed_at = caller()
        buffer.poison()
        self._releases[buffer.address]()

    def buffers(self) -> list[Buffer]:
        """Every allocation that is alive, but for those that share the bytes of a graph pool."""
        with self._lock:
            own = [held[0] for each in self._releases.copy().values() if (held := each.peek())]
            lent = (each for each in self._claims.copy().values() if not each.lease.in_pool)
            tenants = (x for each in self._pooled for x in each.tenants)
            apart = (each for each in tenants if not isinstance(each, PooledBuffer))
            return [*own, *lent, *apart, *self._unclaimed.copy()]

    def layout(self) -> tuple[list[Buffer], dict[Segment, Arena]]:
        """The buffers that have a block of the caching allocator, and the segments with room."""
        with self._lock:
            return [*self._claims.copy().values()], self._cache.spare()

    def pooled_at(self, address: int, moment: int = 0) -> Buffer | None:
        """The buffer that an address stands for, to a task of that moment, in a graph pool or
        at the start of a segment."""
        with self._lock:
            if (segment := self.user_pools.segments.get(address)) and segment.is_live:
                return segment.tenant()
            found = (occupant(each, address, moment) for each in self._pooled)
            return next(filter(None, found), None)

    def vacancy_at(self, address: int) -> BorrowedBuffer | None:
        """A dead tensor's segment, which its allocator still knows of and may back up."""
        segment = self.user_pools.segments.get(address)
        if segment and segment.pool.plugged and not segment.is_live:
            return segment.vacancy(self)
        return None

    def is_awaited(self, buffer: Buffer) -> bool:
        """Whether work that is still queued uses it."""
        return self._scheduler.has_queued(buffer.root)

    def reset_peak(self) -> None:
        self.peak, self.peak_reserved = self.in_use, self.reserved

    def download(self, buffer: Buffer, nbytes: int, read: Callable[[], _T]) -> _T:
        """Has the host `read` the buffer, once the streams have written it."""
        results: list[_T] = []
        copy = Copy(nbytes, buffer, None, lambda: results.append(read()))
        self._scheduler.run_blocking(copy)
        return results[0]

    def _release(self, address: int, reserved: int) -> None:
        with self._lock:
            del self._releases[address]
            self._count("free", -reserved)

    def _count(self, name: str, change: int) -> None:
        self.in_use += change  # With no call in between, at which the collector could release.
        if self.in_use > self.peak:
            self.peak = self.in_use
        if (observers := self._scheduler.observers).all:
            details = {"bytes": abs(change), "in_use": self.in_use, "device": self.index}
            with observers.watching("memory", name, None, None, None, **details):
                pass
