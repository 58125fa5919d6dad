"""A paged cache of which a launch reads a few slots. Only those and their pages are looked at."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from sim_npu.errors import Hazard
from sim_npu.gate import Call
from sim_npu.kernels import Bits
from sim_npu.kernels.core.bits import ALIGNMENT
from sim_npu.ops.cache.slots import STALE, UNWRITTEN_SLOT, WRONG_LAYOUT, Cache, dummies
from sim_npu.ops.cache.tables import BLOCK_ID, TABLE_WIDTH, stretched
from sim_npu.ops.define.poison import POISONED_INDEX, check_indices, uninitialised
from sim_npu.ops.define.rows import padded
from sim_npu.tensor.borrowed import BorrowedBuffer
from sim_npu.tensor.buffer import bucket
from sim_npu.tensor.footprint import Footprint
from sim_npu.tensor.shadow import Mark
from sim_npu.tensor.spaced import SpacedBuffer

CHECKS = (POISONED_INDEX, TABLE_WIDTH, BLOCK_ID, UNWRITTEN_SLOT, WRONG_LAYOUT)
_FEWEST_COPIED = 1024


def outside(indices: np.ndarray, count: int) -> np.ndarray:
    """Where they are not among 0 to `count - 1`."""
    return np.flatnonzero((indices < 0) | (indices >= count))


def _slots(blocks: np.ndarray, positions: np.ndarray, size: int) -> np.ndarray:
    """NumPy divides by a constant several times sooner than it takes a remainder."""
    return (blocks - positions // size) * size + positions


class Pool:
    """The input `slot`, `[pages, page size, heads, width]`, and the input that is its `table`."""

    def __init__(self, call: Call, slot: str, table: str) -> None:
        self.call, self.slot, self.table = call, slot, table
        self.cache = Cache.of(call, slot, nz=False)

    @cached_property
    def _pages(self) -> np.ndarray:
        return self.call.array(self.table)

    def _blocks(self, owners: np.ndarray, positions: np.ndarray) -> np.ndarray:
        columns = positions // self.cache.block_size
        return self._pages.take(owners * self._pages.shape[1] + columns, mode="clip")

    def slots(self, owners: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Where these positions of these requests lie. The two broadcast."""
        return _slots(self._blocks(owners, positions), positions, self.cache.block_size)

    def check(self, owners: np.ndarray, positions: np.ndarray) -> Iterator[Hazard]:
        """Finds what is wrong with reading these positions, which are not negative."""
        call, label, size = self.call, self.call.label(self.table), self.cache.block_size

        def name(at: int) -> str:
            return f"sequence {owners[at]}, position {positions[at]}"

        width = self._pages.shape[1]
        if positions.max(initial=0) >= width * size:
            problem = f"{name(int(positions.argmax()))} is read, but {width} blocks of {size}"
            yield TABLE_WIDTH.found(call, f"{label}: {problem} hold {width * size}")
        if call.buffer(self.table).shadow.may_hold:
            used = np.zeros(self._pages.shape, bool)
            used[owners, positions // size] = True
            yield from (x._replace(spoils=None) for x in check_indices(call, self.table, used))
        blocks = self._blocks(owners, positions)
        for at in outside(blocks, self.cache.blocks)[:1]:
            problem = f"{name(at)} is in block {blocks[at]}, but {call.label(self.slot)}"
            problem += f" has blocks 0 to {self.cache.blocks - 1}"
            yield BLOCK_ID.found(call, f"{label}: {problem}")
        yield from self.check_contents(_slots(blocks, positions, size), owners, name)

    def check_contents(
        self, slots: np.ndarray, owners: np.ndarray, name: Callable[[int], str]
    ) -> Iterator[Hazard]:
        """For slots inside the cache. It also tells the race detector that no others are read."""
        call, cache, buffer = self.call, self.cache, self.call.buffer(self.slot)
        unit, shadow = cache.width * cache.dtype.itemsize, buffer.shadow
        call.rows_read.append((buffer, Footprint.rows(buffer.extent, unit, slots.copy, len(slots))))
        call.followed.add(self.slot)
        if not (shadow.may_hold & (Mark.NZ | Mark.POISON) and len(slots)):
            return
        marks = cache.marks(call, distinct := np.unique(slots))
        if not (marks & (Mark.NZ | Mark.STALE | Mark.POISON)).any():
            return
        marks = marks[distinct.searchsorted(slots)]
        marks = marks * ~dummies(call, shadow, marks, slots // cache.block_size, owners)
        for mark, check, what in (
            (Mark.NZ, WRONG_LAYOUT, "was written as NZ and is read as ND"),
            (Mark.STALE, UNWRITTEN_SLOT, STALE),
            (Mark.POISON, UNWRITTEN_SLOT, f"is {uninitialised(shadow.origin)}"),
        ):
            for at in np.flatnonzero(marks & mark)[:1]:
                where = f"{name(at)} (slot {slots[at]} in block {slots[at] // cache.block_size})"
                yield check.found(call, f"{call.label(self.slot)}: {where} {what}")

    @cached_property
    def step(self) -> int:
        """The distance between pages, in pages, or 0 if a kernel cannot read them in place."""
        buffer = self.call.buffer(self.slot)
        if isinstance(buffer, SpacedBuffer):
            return buffer.step
        misaligned = isinstance(buffer, BorrowedBuffer) and buffer.memory.ctypes.data % ALIGNMENT
        return 0 if misaligned else 1

    @cached_property
    def _whole(self) -> Bits:
        """Any gaps count as pages."""
        buffer = self.call.buffer(self.slot)
        span = buffer.span if isinstance(buffer, SpacedBuffer) else buffer
        return span.bits(self.cache.dtype, stretched(self.call[self.slot], self.step).shape)

    def operand(self, slots: np.ndarray, *, copy: bool = False) -> tuple[Bits, np.ndarray]:
        """What a kernel reads, and where in it these slots lie. It may be a copy of just those."""
        if self.step and not copy:
            size = self.cache.block_size
            return self._whole, slots if self.step == 1 else _slots(
                slots // size * self.step, slots, size
            )
        distinct, places = np.unique(slots.clip(0, self.cache.capacity - 1), return_inverse=True)
        rows = self.cache.read(self.call, distinct).reshape(-1, *self.call[self.slot].shape[2:])
        return padded(rows, bucket(len(rows), _FEWEST_COPIED)), places.reshape(slots.shape)
