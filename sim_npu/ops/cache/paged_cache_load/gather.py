"""Which slots PagedCacheLoad reads, where they go, and what the device would get wrong."""

from collections.abc import Collection, Iterator
from typing import NamedTuple, Self

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.ops.cache.slots import WRONG_LAYOUT, Cache
from sim_npu.ops.cache.tables import BLOCK_ID, TABLE_WIDTH, check_table, ranks_within
from sim_npu.ops.define.poison import POISONED_INDEX, check_indices, more
from sim_npu.ops.define.protocol import Rows, Taint
from sim_npu.tensor.buffer import POISON

SIDES = ("key", "value")
_HUGE = 1 << 40
"""Beyond any tensor, and small enough that sums of int64 indices cut to it cannot wrap."""

NEGATIVE = Check(
    "cache-load.negative",
    "error",
    "A length, a start or the first running total is negative, or the running totals fall.",
    "Give counts of 0 or more, and running totals only with isSeqLensCumsumMode.",
)
ROW_OVERRUN = Check(
    "cache-load.row-overrun",
    "error",
    "The sequences have more tokens than key and value have rows.",
    "Allocate a row for every token, and give running totals only with isSeqLensCumsumMode.",
)
START_REMAINDER = Check(
    "cache-load.start-remainder",
    "warning",
    "A start lies inside a block. The device reads from that block's first row all the same.",
    "Start at a multiple of the block size, and drop the leading rows afterwards.",
)
CHECKS = (
    *(NEGATIVE, ROW_OVERRUN, TABLE_WIDTH, BLOCK_ID),
    *(POISONED_INDEX, WRONG_LAYOUT, START_REMAINDER),
)


def _lengths(call: Call) -> str:
    """GatherPaKvCache has the same inputs in the same order, but two have other names."""
    return call.signature.inputs[3].name


def _starts(call: Call) -> str:
    return call.signature.inputs[6].name


class Reading(NamedTuple):
    """Whether the caches are NZ, the lengths are running totals, and the starts are read."""

    nz: bool
    totals: bool
    starts: bool


class Sequences(NamedTuple):
    """The launch's indices, unchecked, with one element a sequence."""

    table: np.ndarray
    lengths: np.ndarray
    first_rows: np.ndarray
    """Where each sequence goes in the outputs."""
    starts: np.ndarray

    @classmethod
    def read(cls, p: Reading, call: Call) -> Self:
        totals = call.array(_lengths(call)).astype(np.int64).clip(-_HUGE, _HUGE)
        if not p.totals:
            totals = np.concatenate([[0], np.cumsum(totals)])
        lengths = np.diff(totals)
        starts = call.array(_starts(call)) if p.starts else np.zeros_like(lengths)
        starts = starts.astype(np.int64).clip(-_HUGE, _HUGE)
        return cls(call.array("blockTables"), lengths, totals[:-1], starts)

    def pages(self, block_size: int) -> np.ndarray:
        """The table, with each row shifted so that it begins at its sequence's start."""
        width = self.table.shape[1]
        columns = self.starts[:, None] // block_size + np.arange(width)
        return np.take_along_axis(self.table, columns.clip(0, width - 1), axis=1)


def check_sequences(p: Reading, call: Call) -> Iterator[Hazard]:
    yield from check_indices(call, _lengths(call))
    sequences = Sequences.read(p, call)
    caches = [Cache.of(call, f"{side}Cache", nz=p.nz) for side in SIDES]
    sound, blocks, size = sequences.lengths.copy(), caches[0].blocks, caches[0].block_size

    def in_turn() -> Iterator[Hazard]:
        """Each check sees only the sequences that those before it have left sound."""
        yield from _check_rows(call, sequences)
        if p.starts:
            yield from _check_starts(call, sequences.starts, sound > 0, size)
        table, first = sequences.table, sequences.starts // size
        yield from check_table(call, "blockTables", table, sound, blocks, size, first=first)
        for cache in caches:
            yield from cache.check_reads(call, sequences.pages(size), sound, attended=False)

    for hazard in in_turn():
        yield hazard
        sound[list(hazard.spoils or ())] = 0


def _check_rows(call: Call, sequences: Sequences) -> Iterator[Hazard]:
    lengths, first_rows = sequences.lengths, sequences.first_rows
    if (wrong := np.flatnonzero((lengths < 0) | (first_rows < 0))).size:
        b = wrong[0]
        problem = f"sequence {b} has length {lengths[b]}, from output row {first_rows[b]}"
        yield NEGATIVE.found(call, f"{call.label(_lengths(call))}: {problem}")
    rows, ends = call.dim("key", 0), first_rows + lengths
    if (wrong := np.flatnonzero((ends > rows) & (lengths > 0))).size:
        problem = f"has {rows} rows, but sequence {wrong[0]} needs {ends[wrong[0]]}"
        yield ROW_OVERRUN.found(call, f"{call.label('key')}: {problem}{more(wrong.size)}", wrong)


def _check_starts(call: Call, starts: np.ndarray, used: np.ndarray, size: int) -> Iterator[Hazard]:
    for hazard in check_indices(call, _starts(call), used[:, None]):
        used[list(hazard.spoils or ())] = False
        yield hazard
    label = call.label(_starts(call))
    if (wrong := np.flatnonzero(used & (starts < 0))).size:
        problem = f"sequence {wrong[0]} starts at {starts[wrong[0]]}{more(wrong.size)}"
        yield NEGATIVE.found(call, f"{label}: {problem}", wrong)
    if (wrong := np.flatnonzero(used & (starts > 0) & (starts % size != 0))).size:
        start = starts[wrong[0]]
        problem = f"sequence {wrong[0]} starts at {start}, but is read from {start // size * size}"
        yield START_REMAINDER.found(call, f"{label}: {problem}{more(wrong.size)}")


def gather(p: Reading, call: Call, spoiled: Collection[int]) -> dict[str, Rows]:
    """The rows of both outputs. Those of `spoiled` sequences hold the bytes of fresh memory."""
    sequences = Sequences.read(p, call)
    counts = np.minimum(sequences.lengths, call.dim("key", 0) - sequences.first_rows).clip(0)
    owner, position = np.repeat(np.arange(len(counts)), counts), ranks_within(counts)
    at, sound = sequences.first_rows[owner] + position, ~np.isin(owner, list(spoiled))
    caches = [Cache.of(call, f"{side}Cache", nz=p.nz) for side in SIDES]
    size = caches[0].block_size
    column, row = np.divmod(position[sound], size)
    slots = sequences.pages(size)[owner[sound], column].astype(np.int64) * size + row

    def rows(cache: Cache) -> Rows:
        data, poison = cache.read(call, slots), cache.taint(call, slots)
        if len(slots) < len(at):
            data = _spread(np.asarray(data).view(np.uint8), sound, POISON).view(cache.dtype)
            poison = poison and Taint(_spread(poison.rows, sound, False), poison.origin)
        return Rows(at, data, poison)

    return {f"{side}Out": rows(cache) for side, cache in zip(SIDES, caches, strict=True)}


def _spread(rows: np.ndarray, where: np.ndarray, fill: int) -> np.ndarray:
    spread = np.full((len(where), *rows.shape[1:]), fill, rows.dtype)
    spread[where] = rows
    return spread
