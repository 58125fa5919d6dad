"""The memory of graph pools, where tensors that were alive at different times share bytes.

A write there takes the bytes from whichever tensor had them. That tensor learns of it when it is
next used, and what it has lost is then poison.
"""

import bisect
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sim_npu.device.memory.allocator import GRAIN, Arena, Block
from sim_npu.device.memory.lease import Ghost, Lease
from sim_npu.device.sanitizer.operands import Reuse
from sim_npu.device.streams.queues import Capture
from sim_npu.device.tasks.ordering import Run, Timeline, moments
from sim_npu.device.tasks.task import OVERWRITE, REACH, READS, WRITE, Operand, Task
from sim_npu.tensor import Buffer
from sim_npu.tensor.buffer import POISON
from sim_npu.tensor.lazy import LazyMemory
from sim_npu.tensor.shadow import Mark


class _Loss(NamedTuple):
    start: int
    stop: int
    turn: int
    run: Run | None
    is_scratch: bool
    """Whether what lies there now is a graph's temporary."""


class Contents:
    """A segment's bytes, which begin as poison, and the last write to each range of them."""

    def __init__(self, size: int) -> None:
        pages = LazyMemory(size)
        pages.reset(0, size, poison=True)
        self.bytes, self._turn = pages.array, 0
        self.tenants: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._edges = [0]
        self._writes: list[tuple[int, Run | None, bool]] = [(0, None, True)]
        """From each edge to the next."""

    def write(self, start: int, stop: int, run: Run, is_scratch: bool) -> int:
        """Returns its turn."""
        edges, writes = self._edges, self._writes
        first, last = bisect.bisect_left(edges, start), bisect.bisect_right(edges, stop)
        self._turn += 1
        edges[first:last] = start, stop
        writes[first:last] = (self._turn, run, is_scratch), writes[last - 1]
        return self._turn

    def written_since(self, turn: int, start: int, stop: int) -> list[_Loss]:
        edges, found = self._edges, []
        for at in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
            if (write := self._writes[at])[0] > turn:
                found.append(_Loss(max(edges[at], start), min(edges[at + 1], stop), *write))
        return found

    def occupant(self, address: int, moment: int) -> Buffer | None:
        """The tensor that lay there at that moment, or else the likeliest of those dropped."""

        def claim(buffer: Buffer) -> tuple[bool, bool, int]:
            return buffer.lease.was_held_at(moment), buffer.lease.weakly_held, buffer.lease.written

        if not 0 <= (at := address - self.bytes.ctypes.data) < len(self.bytes):
            return None
        there = (each for each in self.tenants if 0 <= at - each.lease.block[1] < each.nbytes)
        return max(there, key=claim, default=None)


class PoolLease(Lease):
    in_pool = suspect = True
    written = 0
    """The turn of its last write."""
    _ended: int | None = None
    _is_scratch = False
    """Whether it was dropped during its own capture, so that only that graph can read it."""

    def __init__(
        self, arena: Arena, block: Block, buffer: Buffer, timeline: Timeline, capture: Capture
    ) -> None:
        super().__init__(arena, block, buffer.uses, timeline)
        self.ghosts, self._capture, self._began = (
            self._inherit(),
            weakref.ref(capture),
            next(moments),
        )
        self._contents: Contents = block[0].contents or Contents(block[0].size)
        block[0].contents = self._contents
        self._contents.tenants.add(buffer)
        self._whole = self._range(buffer)

    @property
    def bytes(self) -> np.ndarray:
        return self._contents.bytes[self.block[1] : self.block[2]]

    def end(self, now: int) -> list[Ghost]:
        capture, self._ended = self._capture(), next(moments)
        self._is_scratch = bool(capture and capture.queues) and not self.weakly_held
        return super().end(now)

    def was_held_at(self, moment: int) -> bool:
        return self._began < moment and (self._ended is None or moment < self._ended)

    def meet(
        self, operand: Operand, task: Task | None, run: Run, replayed: bool, idle: bool
    ) -> bool:
        """Before a task uses it, or without the `task` after. Returns whether it has lost bytes.

        The device is `idle` if no replay is under way.
        """
        buffer, root, role, lost = operand.buffer, operand.root, operand.role, None
        used = self._whole if buffer is root else self._range(buffer)
        if not role & WRITE:
            lost = self._contents.written_since(self.written, *used)
        elif task and not (role == OVERWRITE and buffer is root):  # A write hides what came before.
            lost = self._contents.written_since(self.written, *self._whole)
        if lost:
            # Each replay begins its own tensors anew, and what it leaves unwritten is only padding.
            opens = replayed and task is not None and task.moment == self.opener
            keeps = role & (READS | REACH) or not (replayed or buffer is root)
            self._poison(root, lost, is_reuse=bool(self.written and keeps and not opens))
            if task and (idle or (opens and self.was_held_at(self.opener))):
                for start, stop, *_ in (each for each in lost if each.is_scratch):
                    self._contents.bytes[start:stop] = POISON  # Nothing will read it again.
        if role & WRITE:
            self.written = self._contents.write(*used, run, self._is_scratch)
        return bool(lost)

    def _range(self, buffer: Buffer) -> tuple[int, int]:
        offset, nbytes, _ = buffer.extent
        start = self.block[1] + offset
        return start // GRAIN * GRAIN, -(-(start + nbytes) // GRAIN) * GRAIN

    def _poison(self, root: Buffer, lost: list[_Loss], *, is_reuse: bool) -> None:
        """It only marks the bytes, since they may be another tensor's."""
        shadow, first = root.shadow, self.block[1]
        if is_reuse:
            other = max(lost, key=lambda each: each.turn).run
            place = shadow.allocated_at or "a graph's capture"
            shadow.origin = Reuse(f"{place}, whose memory {other} has since reused")
        elif not shadow.may_hold & Mark.POISON:
            shadow.origin = shadow.allocated_at
        for start, stop in _joined(lost):
            shadow.fill_range(start - first, min(stop - first, root.nbytes), Mark.POISON)


def _joined(losses: Iterable[_Loss]) -> list[list[int]]:
    ranges: list[list[int]] = []
    for start, stop, *_ in losses:
        if ranges and ranges[-1][1] == start:
            ranges[-1][1] = stop
        else:
            ranges.append([start, stop])
    return ranges
