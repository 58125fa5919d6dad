"""The tensors of a graph pool, which share bytes if they were alive at different times.

A write there takes the bytes from whichever tensor had them. When that tensor is next used, what it
has lost is marked as poison. While a task uses it, those bytes are poison too, and then the other
tensor gets them back. So every task sees what it would see if each tensor had memory of its own.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from sim_npu.device.memory.allocator import GRAIN, Arena, Block
from sim_npu.device.memory.contents import Contents, Written
from sim_npu.device.memory.lease import Ghost, Lease
from sim_npu.device.sanitizer.operands import Reuse
from sim_npu.device.tasks.ordering import Run, Timeline, moments
from sim_npu.device.tasks.task import OVERWRITE, REACH, READS, WRITE, Operand, Task
from sim_npu.tensor import Buffer
from sim_npu.tensor.borrowed import BorrowedBuffer, PooledBuffer
from sim_npu.tensor.extent import Extent
from sim_npu.tensor.shadow import Mark

Range = tuple[int, int]
"""Of a segment's bytes."""


class PoolLease(Lease):
    in_pool = suspect = True
    written = 0
    """The turn of its last write."""
    _ended: int | None = None

    def __init__(self, arena: Arena, block: Block, buffer: Buffer, timeline: Timeline) -> None:
        super().__init__(arena, block, buffer.uses, timeline)
        self.ghosts, self._began = self._inherit(), next(moments)
        self.contents: Contents = block[0].contents or Contents(block[0].size)
        block[0].contents = self.contents
        self.contents.tenants.add(buffer)
        self._whole = self._range(buffer)

    @property
    def bytes(self) -> np.ndarray:
        return self.contents.bytes[self.block[1] : self.block[2]]

    def clear(self, start: int, stop: int, *, poison: bool) -> None:
        self.contents.clear(self.block[1] + start, self.block[1] + stop, poison=poison)

    def end(self, now: int) -> list[Ghost]:
        self._ended = next(moments)
        return super().end(now)

    def was_held_at(self, moment: int) -> bool:
        return self._began < moment and (self._ended is None or moment < self._ended)

    @property
    def is_reachable(self) -> bool:
        """Whether the program can still name it."""
        return self._ended is None or self.weakly_held

    def before(
        self, operand: Operand, task: Task, run: Run, replayed: bool, undo: list[Callable[[], None]]
    ) -> bool:
        """Readies it for a task, after which comes `undo`. Returns whether it has lost bytes."""
        buffer, root, role, news = operand.buffer, operand.root, operand.role, None
        used = self._whole if buffer is root else self._range(buffer)
        if role != OVERWRITE or buffer is not root:
            looked_at = self._whole if role & WRITE else used  # A write hides what came before.
            news = self.contents.news(*looked_at, self._began, self.written)
        if news:
            # Each replay begins its own tensors anew, and what it leaves unwritten is only padding.
            opens = replayed and task.moment == self.opener
            keeps = role & (READS | REACH) or not (replayed or buffer is root)
            self._mark(root, news, is_reuse=bool(self.written and keeps and not opens))
            for start, stop in self._hidden(operand, used, news, task):
                undo += [] if role & WRITE else [self.contents.keep(start, stop)]
                self.contents.clear(start, stop, poison=True)
        if role & WRITE:
            self.written = self.contents.note_write(*used, run, (self._began,))
        return bool(news)

    def after(self, operand: Operand, task: Task, run: Run, replayed: bool) -> bool:
        """For a use that only running the task has told of."""
        buffer, root, used = operand.buffer, operand.root, self._range(operand.buffer)
        if not operand.role & WRITE:
            news = self.contents.news(*used, self._began, self.written)
            opens = replayed and task.moment == self.opener
            self._mark(root, news, is_reuse=bool(self.written and not opens))
            return bool(news)
        owners = [self._began]
        if not self.was_held_at(task.moment) and all(x.root is not root for x in task.operands):
            there = self.contents.tenants_at(self.block[1] + buffer.offset)
            owners += [x.lease._began for x in there if x.lease.is_reachable]  # Any may be meant.
        self.written = self.contents.note_write(*used, run, owners)
        return False

    def _range(self, buffer: Buffer) -> Range:
        offset, nbytes, _ = buffer.extent
        start = self.block[1] + offset
        return start // GRAIN * GRAIN, -(-(start + nbytes) // GRAIN) * GRAIN

    def _mark(self, root: Buffer, news: list[Written], *, is_reuse: bool) -> None:
        shadow, first = root.shadow, self.block[1]
        recent = [each for each in news if each.turn > self.written]
        lost = [each for each in recent if self._began not in each.owners]
        if lost and is_reuse:
            other = max(lost, key=lambda each: each.turn).run
            place = shadow.allocated_at or "a graph's capture"
            shadow.origin = Reuse(f"{place}, whose memory {other} has since reused")
        elif lost and not shadow.may_hold & Mark.POISON:
            shadow.origin = shadow.allocated_at
        for start, stop in _joined(each for each in recent if self._began in each.owners):
            shadow.fill_range(start - first, min(stop - first, root.nbytes), Mark.WRITTEN)
        for start, stop in _joined(lost):
            start, stop = start - first, min(stop - first, root.nbytes)
            shadow.fill_range(start, stop, Mark.POISON)
            if isinstance(root, BorrowedBuffer) and not isinstance(root, PooledBuffer):
                root.part(Extent(start, stop - start)).poison()  # It has memory of its own.

    def _hidden(
        self, operand: Operand, used: Range, news: list[Written], task: Task
    ) -> Iterator[Range]:
        """What the task must not see of others' data: all but that of its other operands."""
        shown = [(0, used[0]), (used[1], len(self.contents.bytes))]
        for each in task.operands:
            lease = each.root.lease
            shares = isinstance(lease, PoolLease) and lease.contents is self.contents
            if shares and each.root is not operand.root and each.role != OVERWRITE:
                shown += lease._own(each.buffer)
        for start, stop in _joined(each for each in news if self._began not in each.owners):
            yield from _without(start, stop, shown)

    def _own(self, buffer: Buffer) -> Iterator[Range]:
        """The ranges of a buffer that hold no other tensor's data."""
        news = self.contents.news(*(used := self._range(buffer)), self._began, self.written)
        return _without(*used, [x[:2] for x in news if self._began not in x.owners])


def _joined(parts: Iterable[Written]) -> list[Range]:
    ranges: list[Range] = []
    for start, stop, *_ in parts:
        follows = ranges and ranges[-1][1] == start
        ranges.append((ranges.pop()[0] if follows else start, stop))
    return ranges


def _without(start: int, stop: int, gaps: Iterable[Range]) -> Iterator[Range]:
    for first, last in sorted([*gaps, (stop, stop)]):
        if start < min(first, stop):
            yield start, min(first, stop)
        start = max(start, last)


def occupant(contents: Contents, address: int, moment: int) -> Buffer | None:
    """The tensor that an address stands for, to a task that was captured at that moment, if any.

    It is the one that lay there then. Failing that it is the last written of those still in reach.
    """

    def claim(buffer: Buffer) -> tuple[bool, bool, int]:
        lease = buffer.lease
        return lease.was_held_at(moment), lease.is_reachable, lease.written

    offset = address - contents.bytes.ctypes.data
    there = contents.tenants_at(offset) if 0 <= offset < len(contents.bytes) else ()
    return max(there, key=claim, default=None)
