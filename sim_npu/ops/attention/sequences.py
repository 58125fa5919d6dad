"""What attention operators share about queries that are packed sequence by sequence."""

from collections.abc import Collection, Iterator

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.kernels import Bits
from sim_npu.ops.define.poison import more
from sim_npu.ops.define.protocol import Rows, Write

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


def check_key_rows(call: Call, slot: str, rows: int, ends: np.ndarray) -> Iterator[Hazard]:
    """Finds the sequences whose keys end beyond the `rows` that `slot` has."""
    if (beyond := np.flatnonzero(ends > rows)).size:
        b = beyond[0]
        problem = f"sequence {b} reads up to row {ends[b] - 1} of {rows}{more(beyond.size)}"
        yield KEY_OVERRUN.found(call, f"{call.label(slot)}: {problem}", beyond)


def check_tokens(call: Call, slot: str, counts: np.ndarray) -> Iterator[Hazard]:
    """Compares the rows of `slot` with what the sequences own."""
    rows, owned = call.dim(slot, 0), sum(counts.tolist())
    if owned != rows:
        problem = f"{call.label(slot)}: has {rows} rows, but {len(counts)} sequences own {owned}"
        yield (TOKEN_OVERRUN if owned > rows else SURPLUS_ROWS).found(call, problem)


def written_rows(
    result: np.ndarray | Bits,
    tokens: int,
    counts: np.ndarray,
    written: np.ndarray,
    spoiled: Collection[int],
) -> Write:
    """The write for a result with one row a query, where only some sequences are `written`.

    The device skips a sequence without keys and leaves its rows of the output as they were.
    """
    if not spoiled and result.shape[0] == tokens and all(written.tolist()):
        return result
    data = np.array(result.array).view(result.dtype) if isinstance(result, Bits) else result.copy()
    owner = np.repeat(np.arange(len(counts)), counts)
    undefined = np.isin(owner, list(spoiled))
    data[undefined] = np.nan
    index = np.flatnonzero(written[owner] | undefined)
    return Rows(index, data[index])
