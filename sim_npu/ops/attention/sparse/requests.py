"""What the indexer and sparse attention share: layouts, and lengths that are on the device."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.ops.cache.slots import STALE, UNWRITTEN_SLOT, WRONG_LAYOUT, Cache
from sim_npu.ops.cache.tables import BLOCK_ID, TABLE_WIDTH, check_table, ranks_within
from sim_npu.ops.define import Declared, Require, Rules, T, Tensors
from sim_npu.ops.define.params import Int, Text, param
from sim_npu.ops.define.poison import (
    POISONED_INDEX,
    POISONED_KEY,
    check_indices,
    more,
    uninitialised,
)
from sim_npu.ops.define.protocol import Arrays, Taint, Write
from sim_npu.ops.define.rows import leading
from sim_npu.ops.define.samples import lengths_array, paged_cache
from sim_npu.tensor.shadow import Mark

MAX = 2**63 - 1
Q_LENGTHS, KEY_LENGTHS = "actualSeqLengthsQuery", "actualSeqLengthsKey"
PAGED = {"layout_query": "TND", "layout_key": "PA_BSND"}
WINDOW = f"int sparse_mode=3, int pre_tokens={MAX}, int next_tokens={MAX}"

BAD_LENGTH = Check(
    "sparse.length",
    "error",
    "A length is negative, a running total falls, or either lies beyond its axis.",
    "TND takes running totals. BSND and PA_BSND take each request's own length.",
)
CHECKS = (
    *(BAD_LENGTH, POISONED_INDEX, TABLE_WIDTH, BLOCK_ID),
    *(UNWRITTEN_SLOT, WRONG_LAYOUT, POISONED_KEY),
)
_KEY_AXES = {"BSND": "batch keys", "TND": "keys", "PA_BSND": "blocks block_size"}


@dataclass(frozen=True)
class Requests:
    """The lengths as they are when the launch runs. Query and key rows count through all axes."""

    call: Call
    queries: np.ndarray
    keys: np.ndarray
    first_query: np.ndarray
    first_key: np.ndarray
    causal: bool

    @cached_property
    def owner(self) -> np.ndarray:
        """The request of each query that one owns, as `rows` and `visible` list them."""
        return np.repeat(np.arange(len(self.queries)), self.queries)

    @cached_property
    def rows(self) -> np.ndarray:
        return self.first_query[self.owner] + ranks_within(self.queries)

    @cached_property
    def visible(self) -> np.ndarray:
        later = self.queries[self.owner] - 1 - ranks_within(self.queries)
        return np.maximum(self.keys[self.owner] - later * self.causal, 0)

    def slots(self, b: Any, positions: np.ndarray) -> np.ndarray:
        """The rows of the key that hold these positions of requests `b`."""
        if "blockTable" not in self.call:
            return self.first_key[b] + positions
        page, row = np.divmod(positions, size := self.call.dim("key", 1))
        return self.call.array("blockTable")[b, page].astype(np.int64) * size + row

    def width(self, slot: str) -> int:
        return self.call[slot].numel * self.call.dim("key", -1) // self.call["key"].numel

    def read(self, slot: str, slots: np.ndarray) -> np.ndarray:
        return self.call.buffer(slot).read_rows(
            slots, self.width(slot), self.call[slot].dtype.numpy
        )

    def check_written(self, slot: str, b: np.ndarray, positions: np.ndarray) -> Iterator[Hazard]:
        shadow, size = self.call.buffer(slot).shadow, self.call[slot].dtype.numpy.itemsize
        marks = shadow.read(self.width(slot) * size, self.slots(b, positions))
        paged = "blockTable" in self.call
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


class Sparse(Declared):
    layout_query: str = param("BSND", Text(), "BSND or TND.")
    layout_key: str = param("BSND", Text(), "The query's, or PA_BSND for a paged cache.")
    sparse_mode: int = param(3, Int(), "0 sees every key. 3 is causal, from the last key back.")
    pre_tokens: int = param(MAX, Int(64), "Must keep its default.")
    next_tokens: int = param(MAX, Int(64), "Must keep its default.")

    @property
    def _rows(self) -> str:
        return "tokens" if self.layout_query == "TND" else "batch tokens"

    @property
    def _keys(self) -> str:
        return _KEY_AXES.get(self.layout_key, "keys")

    @property
    def _lengths(self) -> Tensors:
        """The last inputs. One that a layout can do without comes last of all."""
        table = (
            {"blockTable": T("batch table_width", "int32")} if self.layout_key == "PA_BSND" else {}
        )
        fix = "Give each request one length."
        return table | {
            KEY_LENGTHS: T("batch", "int32", optional=self.layout_key == "BSND", fix=fix),
            Q_LENGTHS: T("batch", "int32", optional=self.layout_query == "BSND"),
        }

    @property
    def rules(self) -> Rules:
        layouts = "layout_query in ('BSND', 'TND') and layout_key in (layout_query, 'PA_BSND')"
        return [
            Require("layouts", layouts, "Pass the layouts that query and key have."),
            Require("sparse-mode", "sparse_mode in (0, 3)", "Pass 3 for causal attention."),
            Require("window", "pre_tokens == next_tokens == 2**63 - 1", "Leave them out."),
            Require(
                "block-size", "block_size % 16 == 0 and block_size <= 1024", "Use pages of 128."
            ),
        ]

    def requests(self, call: Call, plan: Sizes) -> Requests:
        def side(slot: str, layout: str, axis: int) -> tuple[np.ndarray, np.ndarray]:
            given = (
                call.array(slot).astype(np.int64) if slot in call else np.full(plan["batch"], axis)
            )
            if layout == "TND":
                return (counts := np.diff(given, prepend=0)), given - counts
            return given, np.arange(len(given)) * axis

        queries, first_query = side(Q_LENGTHS, self.layout_query, plan["tokens"])
        keys, first_key = side(KEY_LENGTHS, self.layout_key, plan.get("keys", 0))
        return Requests(call, queries, keys, first_query, first_key, self.sparse_mode == 3)

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        """Any error here leaves the whole launch undefined."""
        requests = self.requests(call, plan)
        keys = requests.keys * (requests.queries != 0)  # Nothing reads those of an idle request.
        for slot, counts, axis in (
            (Q_LENGTHS, requests.queries, "tokens"),
            (KEY_LENGTHS, keys, "keys"),
        ):
            if slot in call:
                yield from check_indices(call, slot)
                values = call.array(slot)
                if (wrong := np.flatnonzero((counts < 0) | (values > plan.get(axis, MAX)))).size:
                    problem = f"position {wrong[0]} is {values[wrong[0]]}"
                    problem += f", and there are {plan[axis]} rows" if axis in plan else ""
                    yield BAD_LENGTH.found(call, f"{call.label(slot)}: {problem}")
        if "blockTable" in call:
            table, pool = call.array("blockTable"), call["key"].shape[:2]
            for hazard in check_table(call, "blockTable", table, keys, *pool):
                yield hazard._replace(spoils=None)
            for slot in self.spaced:
                if slot in call and call[slot].shape[:2] == pool:
                    Cache.of(call, slot, nz=False).note_reads(call, table, keys)

    def _written(
        self, requests: Requests, results: np.ndarray, fill: float, poison: Taint | None = None
    ) -> Write:
        """An output, from a row for each query that a request owns."""
        if self.layout_query == "TND":
            return leading(results, poison)
        shape = requests.call["query"].shape
        whole = np.full((shape[0] * shape[1], *results.shape[1:]), fill, results.dtype)
        whole[requests.rows] = results
        return leading(whole, poison)

    def _reach(self, call: Call, plan: Sizes) -> int:
        """The most keys that a request can have: the host does not know the lengths."""
        if "blockTable" in call:
            return plan["table_width"] * plan["block_size"]
        return plan["keys"] // (plan["batch"] if self.layout_key == "TND" else 1) or 1

    def _layout_sample(
        self, rng: np.random.Generator, size: SimpleNamespace
    ) -> tuple[Arrays, Mapping[str, tuple[int, ...]]]:
        """The lengths and any table, and the leading axes of the query and of the key."""
        keys = lengths_array(size.lengths, "lengths")
        queries = lengths_array(size.q_lengths, "q_lengths", len(keys))

        def side(counts: np.ndarray, layout: str) -> tuple[np.ndarray, tuple[int, ...]]:
            if layout == "TND":
                return counts.cumsum(dtype=np.int32), (int(counts.sum()),)
            return counts, (len(counts), int(counts.max()))

        own, query = side(queries, self.layout_query)
        seen, key = side(keys, self.layout_key)
        arrays = {Q_LENGTHS: own, KEY_LENGTHS: seen}
        if self.layout_key == "PA_BSND":
            parts = [(1, np.dtype(np.int8))]
            arrays["blockTable"], (pool,) = paged_cache(
                rng, keys, parts, block_size=size.block_size
            )
            key = pool.shape[:2]
        return arrays, {"query": query, "key": key}
