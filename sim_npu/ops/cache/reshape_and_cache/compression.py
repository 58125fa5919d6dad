"""The window and average modes, in which each head of each sequence is cached on its own.

An entry is one such head. It fills consecutive slots with a selection of its rows.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.kernels.cache import with_means
from sim_npu.ops.cache.slots import Cache, check_slots
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define.indexing import take
from sim_npu.ops.define.poison import check_indices, more, taint
from sim_npu.ops.define.protocol import Rows, Taint

NEGATIVE_LENGTH = Check(
    "cache-write.negative-length",
    "error",
    "A sequence has a negative length.",
    "Give each sequence's own token count.",
)
TOKEN_OVERRUN = Check(
    "cache-write.token-overrun",
    "error",
    "The sequences own more tokens than key and value have rows.",
    "Give each sequence's own count, not running totals.",
)
SURPLUS_ROWS = Check(
    "cache-write.surplus-rows",
    "warning",
    "Key and value have rows that no sequence owns; those are not cached.",
    "Make the lengths add up, unless those rows are padding.",
)
WINDOW_RANGE = Check(
    "cache-write.window-range",
    "error",
    "The rows that a head keeps or averages do not lie inside its sequence.",
    "Keep the window, and any offset plus the window, between 0 and the sequence's length.",
)
NEGATIVE_SLOT = Check(
    "cache-write.negative-slot",
    "error",
    "With compression, a head that has rows to write has a negative first slot.",
    "These modes skip nothing: give that head slots of its own.",
)
CHECKS = (NEGATIVE_LENGTH, TOKEN_OVERRUN, SURPLUS_ROWS, WINDOW_RANGE, NEGATIVE_SLOT)


@dataclass(frozen=True)
class Entries:
    """The launch's indices, unchecked, with one element an entry.

    Each entry has a span of `wins` rows from `offsets` on. The window mode keeps only that span,
    and the average mode keeps everything else and the span's mean.
    """

    heads: int
    averages: bool
    first_slots: np.ndarray
    starts: np.ndarray
    """The first token of the entry's sequence."""
    lengths: np.ndarray
    offsets: np.ndarray
    wins: np.ndarray

    @classmethod
    def read(cls, call: Call) -> Self:
        heads, averages = call.dim("key", 1), "offsetIndex" in call
        slots, wins, each = (call.array(s).astype(np.int64) for s in ("slots", "wins", "seqLen"))
        starts, lengths = np.repeat(np.cumsum(each) - each, heads), np.repeat(each, heads)
        offsets = lengths - wins
        if averages:
            offsets = call.array("offsetIndex").astype(np.int64)
            whole = (offsets == -1) | (offsets == lengths) | (wins == 0)
            offsets, wins = np.where(whole, 0, offsets), np.where(whole, 0, wins)
        return cls(heads, averages, slots, starts, lengths, offsets, wins)

    def layout(self, skipped: Collection[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For every row that is written: its entry, its slot, and its position in its sequence.

        A mean has the position at which its span starts.
        """
        dropped = np.maximum(self.wins - 1, 0)
        counts = self.lengths - dropped if self.averages else self.wins.copy()
        counts[list(skipped)] = 0
        entry, rank = np.repeat(np.arange(len(counts)), counts), ranks_within(counts)
        offset = self.offsets[entry]
        shift = (rank > offset) * dropped[entry] if self.averages else offset
        return entry, self.first_slots[entry] + rank, rank + shift


def sanitize(call: Call, capacity: int) -> Iterator[Hazard]:
    for slot in ("slots", "wins", "seqLen", "offsetIndex"):
        yield from check_indices(call, slot) if slot in call else ()
    entries, tokens = Entries.read(call), call.dim("key", 0)
    lengths = entries.lengths[:: entries.heads]
    if (negative := np.flatnonzero(lengths < 0)).size:
        problem = f"sequence {negative[0]} has length {lengths[negative[0]]}{more(negative.size)}"
        yield NEGATIVE_LENGTH.found(call, f"{call.label('seqLen')}: {problem}")
        return
    beyond = entries.starts + entries.lengths > tokens
    if (owned := lengths.sum()) != tokens:
        problem = (
            f"{call.label('key')}: has {tokens} rows, but {len(lengths)} sequences own {owned}"
        )
        check = TOKEN_OVERRUN if owned > tokens else SURPLUS_ROWS
        yield check.found(call, problem, np.flatnonzero(beyond))
    offsets, wins = entries.offsets, entries.wins
    outside = (offsets < 0) | (wins < 0) | (offsets + wins > entries.lengths)
    if (wrong := np.flatnonzero(outside)).size:
        first = wrong[0]
        sequence, head = divmod(first, entries.heads)
        where = f" at offset {offsets[first]}" if entries.averages else ""
        problem = (
            f"{call.label('wins')}: sequence {sequence}, head {head} has a window of {wins[first]}"
            f"{where} in {entries.lengths[first]} tokens{more(wrong.size, 'head')}"
        )
        yield WINDOW_RANGE.found(call, problem, wrong)
    entry, slots, _ = entries.layout(np.flatnonzero(beyond | outside).tolist())
    unplaced = entries.first_slots[entry] < 0
    if (wrong := np.unique(entry[unplaced])).size:
        problem = f"position {wrong[0]} is {entries.first_slots[wrong[0]]}"
        problem = f"{call.label('slots')}: {problem}{more(wrong.size, 'head')}"
        yield NEGATIVE_SLOT.found(call, problem, wrong)
    yield from check_slots(call, "slots", slots, capacity, skipped=unplaced, positions=entry)


def write(call: Call, source: str, cache: Cache, spoiled: Collection[int]) -> Rows:
    """The write of `source`, without the `spoiled` entries."""
    entries = Entries.read(call)
    entry, slots, position = entries.layout(spoiled)
    heads = entries.heads
    at = (entries.starts[entry] + position) * heads + entry % heads
    data = call.data(source).reshape(-1, cache.width)
    poison = taint(call, source, rows=len(data))
    rows = take(data, at)
    poisoned = np.zeros(len(at), bool) if poison is None else poison.rows[at]
    if entries.averages:
        wins = entries.wins[entry]
        means = np.flatnonzero((position == entries.offsets[entry]) & (wins > 0))
        spans = [at[row] + heads * np.arange(wins[row]) for row in means]
        poisoned[means] = [poison is not None and poison.rows[span].any() for span in spans]
        if isinstance(rows, np.ndarray):
            for row, span in zip(means, spans, strict=True):
                rows[row] = _mean(data[span])
        elif means.size:
            rows = with_means(rows, means, data, at[means], wins[means], heads)
    return cache.write(slots, rows, None if poison is None else Taint(poisoned, poison.origin))


def _mean(rows: np.ndarray) -> np.ndarray:
    """Summed in float32 from the first row to the last: an order that XLA would not keep."""
    with np.errstate(all="ignore"):
        return np.cumsum(rows.astype(np.float32), axis=0)[-1] / np.float32(len(rows))


def draw_entries(
    rng: np.random.Generator, lengths: np.ndarray, heads: int, capacity: int, averages: bool
) -> dict[str, np.ndarray]:
    """Spans inside their sequences, and shuffled runs of slots that fit and do not overlap."""
    each = np.repeat(lengths, heads).astype(np.int64)
    most = each if each.sum() <= capacity else np.minimum(each, capacity // np.count_nonzero(each))
    counts = wins = rng.integers(np.minimum(most, 1), most + 1)
    extra = {}
    if averages:
        counts = np.where(rng.random(len(each)) < 0.25, most, counts)
        wins = np.minimum(each - counts + 1, each)
        offsets = rng.integers(0, each - wins + 1)
        extra["offsetIndex"] = np.where(counts == each, -1, offsets)
    order, slots = rng.permutation(len(each)), np.empty_like(each)
    gaps = np.sort(rng.integers(0, capacity - counts.sum() + 1, len(each)))
    slots[order] = np.cumsum(counts[order]) - counts[order] + gaps
    indices = {"slots": slots, "wins": wins, "seqLen": lengths} | extra
    return {slot: values.astype(np.int32) for slot, values in indices.items()}
