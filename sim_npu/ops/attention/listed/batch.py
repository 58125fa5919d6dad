"""Which request each row of the query belongs to, by the lengths as they are when a launch runs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.ops.attention.lengths import Spans, check_between
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define.protocol import Arrays, Rows, Taint, Write
from sim_npu.ops.define.rows import written
from sim_npu.tensor.buffer import Data

OFFSETS, Q_LENGTHS, KEY_LENGTHS = "cuSeqlensQ", "sequsedQ", "sequsedKv"

BAD_LENGTH = Check(
    "attention.device-length",
    "error",
    "A length is negative or beyond its axis, or running totals fall or do not start at 0.",
    "Give cu_seqlens_q running totals with a leading 0, and seqused each request's own count.",
)


def lengths_of(call: Call) -> Arrays:
    return {slot: call.array(slot) for slot in (KEY_LENGTHS, OFFSETS, Q_LENGTHS) if slot in call}


def _spans(call: Call, rows: int) -> Spans:
    return Spans(call.dim(KEY_LENGTHS, 0), rows, OFFSETS, Q_LENGTHS, from_zero=True)


def check_lengths(call: Call, rows: int) -> Iterator[Hazard]:
    """`rows` is the extent of the query's axis of tokens."""
    yield from check_between(call, BAD_LENGTH, KEY_LENGTHS, 0)
    yield from _spans(call, rows).check(call, BAD_LENGTH)


@dataclass(frozen=True)
class Batch:
    """Fields have an element for each request, and properties one for each token that they own."""

    starts: np.ndarray
    """Its first row of the query, counted through all axes before the heads."""
    queries: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, call: Call, rows: int) -> "Batch":
        """From lengths that `check_lengths` has passed. Without offsets, each has `rows` rows."""
        spans, keys = _spans(call, rows), call.array(KEY_LENGTHS).astype(np.int64)
        return cls(spans.firsts(call), spans.used(call), keys)

    @cached_property
    def owner(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.queries)), self.queries)

    @cached_property
    def rank(self) -> np.ndarray:
        return ranks_within(self.queries)

    @cached_property
    def row(self) -> np.ndarray:
        return self.starts[self.owner] + self.rank

    @cached_property
    def position(self) -> np.ndarray:
        """The queries are a request's last tokens. Those of padding, without keys, are negative."""
        return (self.keys - self.queries)[self.owner] + self.rank

    def groups(self, size: int) -> list[np.ndarray]:
        """All tokens, as `[groups, size]` neighbours in a request and as `[the rest, 1]`."""
        grouped = self.rank < (self.queries // size * size)[self.owner]
        return [np.flatnonzero(grouped).reshape(-1, size), np.flatnonzero(~grouped)[:, None]]

    def write(self, results: Data, rows: int, poison: Taint | None) -> Write:
        """An output of so many rows, from a result for each token. The rest stay unwritten."""
        if len(results) == rows:
            return written(results, poison)
        poison = poison and Taint(poison.rows[self.row], poison.origin)
        return Rows(self.row, results.reshape(len(results), math.prod(results.shape[1:])), poison)
