"""The bytes of a graph pool's segment, and whose data each range of them holds."""

import bisect
import weakref
from collections.abc import Callable, Container
from functools import partial
from typing import NamedTuple

import numpy as np

from sim_npu.device.tasks.ordering import Run
from sim_npu.tensor import Buffer, lazy
from sim_npu.tensor.buffer import POISON


class Written(NamedTuple):
    start: int
    stop: int
    turn: int
    run: Run | None
    owners: Container[int]
    """The tenants whose data it is, by the moments at which they began."""


class Contents:
    """It begins as poison, and takes host memory only where it is written."""

    def __init__(self, size: int) -> None:
        self._pages = lazy.LazyMemory(size)
        self._pages.reset(0, size, poison=True)
        self.bytes, self._turn = self._pages.array, 0
        self.tenants: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._edges = [0]
        self._writes: list[tuple[int, Run | None, Container[int]]] = [(0, None, ())]
        """From each edge to the next."""

    def note_write(self, start: int, stop: int, run: Run, owners: Container[int]) -> int:
        """Returns its turn."""
        edges, writes = self._edges, self._writes
        first, last = bisect.bisect_left(edges, start), bisect.bisect_right(edges, stop)
        self._turn += 1
        edges[first:last] = start, stop
        writes[first:last] = (self._turn, run, owners), writes[last - 1]
        return self._turn

    def news(self, start: int, stop: int, tenant: int, seen: int) -> list[Written]:
        """The ranges that hold another's data, or have been written since the turn `seen`."""
        edges, found = self._edges, []
        for at in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
            turn, run, owners = self._writes[at]
            if turn > seen or (turn and tenant not in owners):
                found += [
                    Written(max(edges[at], start), min(edges[at + 1], stop), turn, run, owners)
                ]
        return found

    def clear(self, start: int, stop: int, *, poison: bool) -> None:
        if lazy.is_worthwhile(stop - start):
            self._pages.reset(start, stop, poison=poison)
        else:
            self.bytes[start:stop] = POISON if poison else 0

    def keep(self, start: int, stop: int) -> Callable[[], None]:
        """Returns what puts these bytes back, but for those that are written meanwhile."""
        return partial(self._put_back, start, self.bytes[start:stop].copy(), self._turn)

    def _put_back(self, first: int, kept: np.ndarray, turn: int) -> None:
        for start, stop, written, *_ in self.news(first, first + len(kept), 0, 0):
            if written <= turn:
                self.bytes[start:stop] = kept[start - first : stop - first]

    def tenants_at(self, offset: int) -> list[Buffer]:
        return [each for each in self.tenants if 0 <= offset - each.lease.block[1] < each.nbytes]
