"""A device's share of the program's pools: which is in use, and what their segments reserve."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from sim_npu.device.memory.allocator import Cache
from sim_npu.device.memory.segments import Mapped, UserPool
from sim_npu.device.tasks.ordering import Strand


class UserPools:
    """But for `routed_to`, call it under the `lock` of the device's memory."""

    def __init__(self, cache: Cache, lock: Any) -> None:
        self.routes: dict[int, UserPool] = {}
        """The pool that a thread's new tensors join, by the thread's id."""
        self.segments: dict[int, Mapped] = {}
        """By their addresses."""
        self._pools: weakref.WeakSet[UserPool] = weakref.WeakSet()
        self._cache, self._lock = cache, lock

    @contextlib.contextmanager
    def routed_to(self, pool: UserPool | None) -> Iterator[None]:
        """Contexts nest, and the inner one holds."""
        outer = self.routes.pop(thread := threading.get_ident(), None)
        if pool:
            with self._lock:
                self._pools.add(pool)
            self.routes[thread] = pool
        try:
            yield
        finally:
            self.routes.pop(thread, None)
            self.routes.update({thread: outer} if outer else {})

    def choose(self, nbytes: int, pool: UserPool, stream: Strand) -> Mapped:
        """A segment for a new tensor, in place of dead ones. Reserve its size, then `add` it."""
        segment = pool.take_vacant(stream, nbytes) or Mapped(pool, nbytes, stream)
        self._cache.settle()
        self._cache.reserved -= segment.counted
        self._give_up(pool, segment.size - segment.counted)
        segment.counted = 0
        return segment

    def add(self, segment: Mapped) -> None:
        segment.counted, address = segment.size, segment.handle.address
        self.segments[address] = segment.pool.segments[address] = segment

    def trim(self, *, is_full: bool) -> None:
        for pool in self._pools:
            if pool.is_dropped or (is_full and pool.use_on_oom):
                self._give_up(pool, self._cache.reserved)

    def remove_dead(self) -> list[Mapped]:
        """Those of the pools that have been dropped."""
        dead = [x for pool in self._pools if pool.is_dropped for x in pool.dead()]
        for each in dead:
            self._forget(each)
        return dead

    def _give_up(self, pool: UserPool, nbytes: int) -> None:
        """Stops counting up to so many bytes of its dead tensors."""
        while nbytes > 0 and pool.spare:
            segment, _ = pool.spare.popitem()
            part = min(nbytes, segment.counted)
            segment.counted, nbytes = segment.counted - part, nbytes - part
            self._cache.reserved -= part
            if segment.counted:
                pool.spare[segment] = None
            elif not pool.plugged:  # Nobody has been told of its address.
                self._forget(segment)

    def _forget(self, segment: Mapped) -> None:
        del self.segments[segment.handle.address], segment.pool.segments[segment.handle.address]
