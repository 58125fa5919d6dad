"""The requests of one launch of an indexer or of sparse attention, and where their keys lie."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sim_npu.errors import Hazard
from sim_npu.gate import Call
from sim_npu.ops.cache.slots import STALE, UNWRITTEN_SLOT, WRONG_LAYOUT, dummies
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define.poison import POISONED_KEY, more, taint, uninitialised
from sim_npu.tensor.buffer import Data
from sim_npu.tensor.shadow import Mark

PAGED = {"layout_query": "TND", "layout_key": "PA_BSND"}


def query_rows(call: Call) -> int:
    return math.prod(call["query"].shape[:-2])


@dataclass(frozen=True)
class Requests:
    """The lengths as they are when the launch runs. Query and key rows count through all axes."""

    call: Call
    queries: np.ndarray
    keys: np.ndarray
    first_query: np.ndarray
    first_key: np.ndarray
    ends: np.ndarray | None
    """How many tokens each request's last query sees. Without them, every query sees all keys."""
    keys_among: Callable[[np.ndarray], np.ndarray] = np.asarray
    """How many keys there are for so many leading tokens, if not one each."""

    @cached_property
    def owner(self) -> np.ndarray:
        """The request of each query that one owns, as `rows` and `visible` list them."""
        return np.repeat(np.arange(len(self.queries)), self.queries)

    @cached_property
    def rows(self) -> np.ndarray:
        return self.first_query[self.owner] + ranks_within(self.queries)

    @cached_property
    def visible(self) -> np.ndarray:
        if self.ends is None:
            return self.keys[self.owner]
        later = self.queries[self.owner] - 1 - ranks_within(self.queries)
        return self.keys_among(self.ends[self.owner] - later).clip(0, self.keys[self.owner])

    @cached_property
    def initialised(self) -> np.ndarray:
        """Which queries are. The others are padding: whatever they read, their rows are poison."""
        padding = taint(self.call, "query", rows=query_rows(self.call))
        return ~padding.rows[self.rows] if padding else np.ones(len(self.rows), bool)

    def pooled(self, size: int, leftover: str) -> "Requests":
        """The same, if a key stands for `size` tokens, and input `leftover` counts later ones."""
        if self.ends is None:
            return self
        ends = self.keys * size + (self.call.array(leftover) if leftover in self.call else 0)
        return replace(self, ends=ends, keys_among=lambda tokens: tokens // size)

    def slots(self, b: Any, positions: np.ndarray) -> np.ndarray:
        """The rows of the key that hold these positions of requests `b`."""
        if "blockTable" not in self.call:
            return self.first_key[b] + positions
        page, row = np.divmod(positions, size := self.call.dim("key", 1))
        return self.call.array("blockTable")[b, page].astype(np.int64) * size + row

    def width(self, slot: str) -> int:
        return self.call[slot].numel * self.call.dim("key", -1) // self.call["key"].numel

    def read(self, slot: str, slots: np.ndarray) -> Data:
        return self.call.buffer(slot).data_rows(
            slots, self.width(slot), self.call[slot].dtype.numpy
        )

    def marks(self, slot: str, b: np.ndarray, positions: np.ndarray) -> np.ndarray:
        row_bytes = self.width(slot) * self.call[slot].dtype.numpy.itemsize
        return self.call.buffer(slot).shadow.read(row_bytes, self.slots(b, positions))

    def check_written(self, slot: str, b: np.ndarray, positions: np.ndarray) -> Iterator[Hazard]:
        shadow, marks = self.call.buffer(slot).shadow, self.marks(slot, b, positions)
        if paged := "blockTable" in self.call:
            blocks = self.slots(b, positions) // self.call.dim("key", 1)
            marks = marks * ~dummies(self.call, shadow, marks, blocks, b)
        for mark, check, what in (
            (Mark.NZ, WRONG_LAYOUT, "was written as NZ and is read as ND"),
            (
                Mark.POISON,
                UNWRITTEN_SLOT if paged else POISONED_KEY,
                STALE if (marks & Mark.STALE).any() else f"is {uninitialised(shadow.origin)}",
            ),
        ):
            if (wrong := np.flatnonzero(marks & mark)).size:
                problem = f"sequence {b[wrong[0]]}, position {positions[wrong[0]]} {what}"
                problem += more(len(np.unique(b[wrong])))
                yield check.found(self.call, f"{self.call.label(slot)}: {problem}")

    def suspect(self, *slots: str) -> list[str]:
        """Those that are there and may hold something that `check_written` reports."""
        self.call.followed.update(slots)
        given = (slot for slot in slots if slot in self.call)
        return [s for s in given if self.call.buffer(s).shadow.may_hold & (Mark.NZ | Mark.POISON)]
