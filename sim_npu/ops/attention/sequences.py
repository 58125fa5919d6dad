"""What attention operators share about queries that are packed sequence by sequence."""

from collections.abc import Callable, Collection, Iterator

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.gate.signature import Problem
from sim_npu.kernels import Bits
from sim_npu.kernels.core.bits import from_bits
from sim_npu.ops.attention.arrays import filled
from sim_npu.ops.define import Require
from sim_npu.ops.define.poison import more
from sim_npu.ops.define.protocol import Rows, Write
from sim_npu.ops.define.rows import to_numpy
from sim_npu.ops.define.samples import SCORE_SPREAD
from sim_npu.tensor.buffer import Data

NEGATIVE_LENGTH = Check(
    "attention.negative-length", "error", "A length is negative.", "Give counts of 0 or more."
)
TOKEN_OVERRUN = Check(
    "attention.token-overrun",
    "error",
    "The sequences own more query tokens than the query has rows.",
    "Give each sequence's own count, not running totals.",
)
SURPLUS_ROWS = Check(
    "attention.surplus-rows",
    "warning",
    "The query has rows that no sequence owns; their outputs are left unwritten.",
    "Ignore those rows of the output, or make the counts add up.",
)
KEY_OVERRUN = Check(
    "attention.key-overrun",
    "error",
    "A sequence's keys run past the end of the key or value tensor.",
    "Give each sequence's own key count, not running totals, and pass all its rows.",
)
CHECKS = (NEGATIVE_LENGTH, TOKEN_OVERRUN, SURPLUS_ROWS, KEY_OVERRUN)

HEAD_RULES = (
    Require("heads", "head_num > 0", "Pass the number of query heads."),
    Require(
        "kv-heads",
        "kv_head_num >= 0 and head_num % (kv_head_num or 1) == 0",
        "Give every key head the same number of query heads.",
    ),
)


def query_spread(scale: float, width: int) -> float:
    """For samples: the spread of queries that gives scores of `SCORE_SPREAD` against unit keys."""
    scale = max(abs(scale), 1e-3) if 0 < abs(scale) < np.inf else 1
    return SCORE_SPREAD / (scale * width**0.5)


def causal_mask(side: int, dtype: np.dtype) -> np.ndarray:
    """For samples of SelfAttention."""
    return np.triu(np.full((side, side), -np.inf if dtype == np.float16 else 1, dtype), 1)


def misfit_slices(slot: str, axis: int) -> Callable[[Call], Problem]:
    """For a rule that a mask of rank 3 has a slice for each sequence, which `slot` counts."""

    def got(call: Call) -> Problem:
        slices, batch = call.dim("mask", 0), call.dim(slot, axis)
        return call["mask"].rank == 3 and slices != batch and f"{slices} for {batch} sequences"

    return got


def check_each(
    check: Check, call: Call, slot: str, wrong: np.ndarray, problem: Callable[[int], str]
) -> Iterator[Hazard]:
    """One finding, which spoils the sequences that are `wrong` and describes the first."""
    if (found := wrong.nonzero()[0]).size:
        text = f"{call.label(slot)}: sequence {found[0]} {problem(found[0])}{more(found.size)}"
        yield check.found(call, text, found)


def check_lengths(call: Call, slot: str, lengths: np.ndarray) -> Iterator[Hazard]:
    if (negative := np.flatnonzero(lengths < 0)).size:
        problem = f"sequence {negative[0]} has length {lengths[negative[0]]}{more(negative.size)}"
        yield NEGATIVE_LENGTH.found(call, f"{call.label(slot)}: {problem}")


def check_key_rows(call: Call, slot: str, rows: int, ends: np.ndarray) -> Iterator[Hazard]:
    """Finds the sequences whose keys end beyond the `rows` that `slot` has."""
    return check_each(
        KEY_OVERRUN, call, slot, ends > rows, lambda b: f"reads up to row {ends[b] - 1} of {rows}"
    )


def check_tokens(call: Call, slot: str, counts: np.ndarray) -> Iterator[Hazard]:
    """Compares the rows of `slot` with what the sequences own."""
    rows, owned = call.dim(slot, 0), sum(counts.tolist())
    if owned != rows:
        problem = f"{call.label(slot)}: has {rows} rows, but {len(counts)} sequences own {owned}"
        yield (TOKEN_OVERRUN if owned > rows else SURPLUS_ROWS).found(call, problem)


def written_rows(
    call: Call,
    result: Data | Bits,
    counts: np.ndarray,
    written: np.ndarray,
    spoiled: Collection[int],
) -> Write:
    """The write for a result with one row a query, where only some sequences are `written`.

    The device skips a sequence without keys and leaves its rows of the output as they were.
    """
    if not spoiled and result.shape[0] == call.dim("query", 0) and all(written.tolist()):
        return result
    data = from_bits(result) if call.on_card else to_numpy(result).copy()
    owner = np.repeat(np.arange(len(counts)), counts)
    undefined = np.isin(owner, list(spoiled))
    index = np.flatnonzero(written[owner] | undefined)
    return Rows(index, filled(data, undefined, np.nan)[index])
