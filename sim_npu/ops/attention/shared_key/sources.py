"""The two ways to name a token's keys in a cache: as a run of positions, or by a list."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.kernels.attention.listed import Listed
from sim_npu.ops.attention.listed.batch import Batch
from sim_npu.ops.attention.listed.launch import LONG
from sim_npu.ops.attention.listed.pool import Pool, outside
from sim_npu.ops.cache.slots import SLOT_RANGE
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define.poison import POISONED_INDEX, more, taint, uninitialised
from sim_npu.tensor import align_up

UNFETCHED = Check(
    "shared-key.unfetched-entry",
    "error",
    "A list has -1, or an entry that is not finished, among those that are used.",
    "The device fetches nothing for it, yet weighs it. Put the row's own entries first.",
)


@dataclass(frozen=True)
class Runs:
    """Each token reads its positions from `first` up to `stop`. Neither falls within a request."""

    pool: Pool
    batch: Batch
    first: np.ndarray
    stop: np.ndarray
    longest: int | None = None
    """The most that any lengths could give a token, if that is known."""

    def check(self) -> Iterator[Hazard]:
        owners = np.flatnonzero(self.batch.queries)
        ends = self.batch.queries.cumsum()[owners]
        first, stop = self.first[ends - self.batch.queries[owners]], self.stop[ends - 1]
        reach = self.pool.call.dim(self.pool.table, 1) * self.pool.cache.block_size
        if stop.max(initial=0) > reach:  # Such a length may be far too large to spell out.
            first = np.maximum(stop - 1, 0)
        counts = stop - first
        return self.pool.check(owners.repeat(counts), first.repeat(counts) + ranks_within(counts))

    def listed(self, tokens: np.ndarray) -> Listed:
        span = self.longest and align_up(self.longest + tokens.shape[1] - 1, 16)
        tiles, low = (span,) if span and span < LONG[0] else LONG, self.first[tokens[:, :1]]
        first, stop = self.first[tokens] - low, self.stop[tokens] - low
        slots = self.pool.slots(self.batch.owner[tokens[:, :1]], low + np.arange(stop.max()))
        keys, rows = self.pool.operand(slots)
        return Listed(keys, None, rows, first, stop, tiles)


class _List:
    """Each token reads what the head of its row of the input `slot` names."""

    counts: np.ndarray

    def __init__(self, pool: Pool, batch: Batch, slot: str) -> None:
        self.pool, self.batch, self.slot = pool, batch, slot
        lists = pool.call.array(slot)
        self.lists = lists.reshape(-1, lists.shape[-1])[batch.row]

    def _leading(self, counts: np.ndarray) -> np.ndarray:
        return np.arange(self.lists.shape[1], dtype=np.int32) < counts.astype(np.int32)[:, None]

    def _check_written(self, read: np.ndarray) -> Iterator[Hazard]:
        """A padded token's list may be poison like its query, as the indexer makes it valid."""
        call = self.pool.call
        if poison := taint(call, self.slot, rows=call[self.slot].numel):
            rows = poison.rows.reshape(-1, read.shape[1])
            wrong = rows[self.batch.row] & read
            if padding := taint(call, "q", rows=len(rows)):
                wrong[padding.rows[self.batch.row]] = False
            for token, at in np.argwhere(wrong)[:1]:
                problem = f"{self._name(token, at)} is {uninitialised(poison.origin)}"
                yield POISONED_INDEX.found(call, f"{call.label(self.slot)}: {problem}")

    def _name(self, token: int, at: int) -> str:
        return f"element {at} of row {self.batch.row[token]}"

    def _slots(self, tokens: np.ndarray, values: np.ndarray) -> np.ndarray:
        return values

    def listed(self, tokens: np.ndarray) -> Listed:
        """For groups of one token. Memory gives rows sooner in their own order."""
        stop = self.counts[tokens]
        values = np.where(self._leading(stop[:, 0]), self.lists[tokens[:, 0]], 2**31 - 1)
        values.sort()
        keys, rows = self.pool.operand(self._slots(tokens, values))
        return Listed(keys, None, rows, 0 * stop, stop, LONG)


class Slots(_List):
    """Physical slots, up to the first that is negative, and no more than the request's keys."""

    def __init__(self, pool: Pool, batch: Batch, slot: str) -> None:
        super().__init__(pool, batch, slot)
        self.most = batch.keys[batch.owner] * (batch.position >= 0)
        listed = np.minimum.accumulate(self.lists >= 0, axis=1).sum(axis=1)
        self.counts = np.minimum(listed, self.most)

    def check(self) -> Iterator[Hazard]:
        call, used = self.pool.call, self._leading(self.counts)
        yield from self._check_written(self._leading(np.minimum(self.counts + 1, self.most)))
        slots = self.lists[used]

        def name(at: int) -> str:
            return self._name(*np.argwhere(used)[at])

        for at in outside(slots, self.pool.cache.capacity)[:1]:
            problem = f"{name(at)} is slot {slots[at]}, but the cache has slots 0 to "
            problem += f"{self.pool.cache.capacity - 1}"
            yield SLOT_RANGE.found(call, f"{call.label(self.slot)}: {problem}")
        yield from self.pool.check_contents(slots, self.batch.owner.repeat(self.counts), name)


class Entries(_List):
    """Entry numbers, as many as the token has `finished` entries."""

    def __init__(self, pool: Pool, batch: Batch, slot: str, finished: np.ndarray) -> None:
        super().__init__(pool, batch, slot)
        self.counts = np.minimum(finished, self.lists.shape[1])
        self.finished = finished.astype(np.uint32)  # Against which -1 is too large.

    def check(self) -> Iterator[Hazard]:
        call, used = self.pool.call, self._leading(self.counts)
        yield from self._check_written(used)
        if (wrong := used & (self.lists.view(np.uint32) >= self.finished[:, None])).any():
            token, at = np.argwhere(wrong)[0]
            problem = (
                f"expected one of the row's {self.finished[token]} finished entries at "
                f"{self._name(token, at)}, got {self.lists[token, at]}"
                f"{more(int(wrong.any(axis=1).sum()), 'row')}"
            )
            yield UNFETCHED.found(call, f"{call.label(self.slot)}: {problem}")
        yield from self.pool.check(self.batch.owner.repeat(self.counts), self.lists[used])

    def _slots(self, tokens: np.ndarray, values: np.ndarray) -> np.ndarray:
        return self.pool.slots(self.batch.owner[tokens], values)
