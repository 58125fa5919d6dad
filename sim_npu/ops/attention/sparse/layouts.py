"""What the indexers and sparse attention share: layouts, and lengths that are on the device."""

import math
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.ops.attention.lengths import MAX, Spans
from sim_npu.ops.attention.sparse.requests import Requests, query_rows
from sim_npu.ops.cache.slots import UNWRITTEN_SLOT, WRONG_LAYOUT, Cache
from sim_npu.ops.cache.tables import BLOCK_ID, TABLE_WIDTH, check_table
from sim_npu.ops.define import Declared, Require, Rules, T, Tensors
from sim_npu.ops.define.indexing import put
from sim_npu.ops.define.params import Int, Text, param
from sim_npu.ops.define.poison import POISONED_INDEX, POISONED_KEY
from sim_npu.ops.define.protocol import Arrays, Rows, Taint, Write
from sim_npu.ops.define.rows import leading
from sim_npu.ops.define.samples import lengths_array, paged_cache
from sim_npu.tensor.buffer import Data

Q_LENGTHS, KEY_LENGTHS = "actualSeqLengthsQuery", "actualSeqLengthsKey"
WINDOW = f"int sparse_mode=3, int pre_tokens={MAX}, int next_tokens={MAX}"

BAD_LENGTH = Check(
    "sparse.length",
    "error",
    "A length is negative, a running total falls, or either lies beyond its axis.",
    "TND takes running totals. BSND and a paged cache take each request's own length.",
)
CHECKS = (
    *(BAD_LENGTH, POISONED_INDEX, TABLE_WIDTH, BLOCK_ID),
    *(UNWRITTEN_SLOT, WRONG_LAYOUT, POISONED_KEY),
)
PAGE_SIZES = Require(
    "block-size", "block_size % 16 == 0 and block_size <= 1024", "Use pages of 128."
)
_KEY_AXES = {"BSND": "batch keys", "TND": "keys"}


class Sparse(Declared):
    """`Windowed` and `Masked` add the parameters, which two generations of calls spell apart."""

    @property
    def _layouts(self) -> tuple[str, str]:
        """The query's and the key's."""
        raise NotImplementedError

    @property
    def _causal(self) -> bool:
        raise NotImplementedError

    @property
    def _packed(self) -> bool:
        return self._layouts[0] == "TND"

    @property
    def _paged(self) -> bool:
        return self._layouts[1] not in _KEY_AXES

    @property
    def _rows(self) -> str:
        return "tokens" if self._packed else "batch tokens"

    @property
    def _keys(self) -> str:
        return _KEY_AXES.get(self._layouts[1], "blocks block_size")

    def _lengths(self, dtype: Any = "int32") -> Tensors:
        """The last inputs. One that a layout can do without comes last of all."""
        table = {"blockTable": T("batch table_width", "int32")} if self._paged else {}
        fix = "Give each request one length."
        return table | {
            KEY_LENGTHS: T("batch", dtype, optional=self._layouts[1] == "BSND", fix=fix),
            Q_LENGTHS: T("batch", dtype, optional=not self._packed),
        }

    def _spans(self, plan: Sizes) -> list[Spans]:
        """Those of the queries and of the keys."""
        batch, sizes = plan["batch"], (plan["tokens"], plan.get("keys", MAX))
        return [
            Spans(batch, rows, totals=slot) if layout == "TND" else Spans(batch, rows, counts=slot)
            for slot, layout, rows in zip(
                (Q_LENGTHS, KEY_LENGTHS), self._layouts, sizes, strict=True
            )
        ]

    def requests(self, call: Call, plan: Sizes) -> Requests:
        own, seen = self._spans(plan)
        keys = seen.used(call)
        ends = keys if self._causal else None
        return Requests(call, own.used(call), keys, own.firsts(call), seen.firsts(call), ends)

    def _check_lengths(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        own, seen = self._spans(plan)
        yield from own.check(call, BAD_LENGTH)
        yield from seen.check(call, BAD_LENGTH, own.used(call) != 0)

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        """Any error here leaves the whole launch undefined."""
        yield from self._check_lengths(call, plan)
        if "blockTable" in call:
            requests = self.requests(call, plan)
            keys = requests.keys * (requests.queries != 0)  # Nothing reads an idle request's.
            table, pool = call.array("blockTable"), call["key"].shape[:2]
            for hazard in check_table(call, "blockTable", table, keys, *pool):
                yield hazard._replace(spoils=None)
            for slot in self.spaced:
                if slot in call and call[slot].shape[:2] == pool:
                    Cache.of(call, slot, nz=False).note_reads(call, table, keys)

    @property
    def _fills_spare_rows(self) -> bool:
        """Whether the rows that no request owns are written too."""
        return not self._packed

    def _written(
        self, requests: Requests, results: Data, fill: float, poison: Taint | None = None
    ) -> Write:
        """An output, from a row for each query that a request owns."""
        rows, width = requests.rows, math.prod(results.shape[1:])
        if not self._fills_spare_rows:
            own = poison and Taint(poison.rows[rows], poison.origin)
            return Rows(rows, results.reshape(len(rows), width), own)
        xp = results.__array_namespace__()
        whole = xp.full((query_rows(requests.call), width), fill, results.dtype)
        whole = put(whole, rows, results.reshape(len(rows), width))
        owned = np.bincount(rows, minlength=len(whole)) > 0
        return leading(whole, poison and Taint(poison.rows & owned, poison.origin))

    def _reach(self, call: Call, plan: Sizes) -> int:
        """The most keys that a request can have: the host does not know the lengths."""
        if "blockTable" in call:
            return plan["table_width"] * plan["block_size"]
        return plan["keys"] // (plan["batch"] if self._layouts[1] == "TND" else 1) or 1

    def _layout_sample(
        self, rng: np.random.Generator, size: SimpleNamespace
    ) -> tuple[dict[str, np.ndarray], Mapping[str, tuple[int, ...]]]:
        """The lengths and any table, and the leading axes of the query and of the key."""
        queries, keys = sample_lengths(size)

        def side(counts: np.ndarray, layout: str) -> tuple[np.ndarray, tuple[int, ...]]:
            if layout == "TND":
                return counts.cumsum(dtype=np.int32), (int(counts.sum()),)
            return counts, (len(counts), int(counts.max()))

        (own, query), (seen, key) = map(side, (queries, keys), self._layouts)
        arrays = {Q_LENGTHS: own, KEY_LENGTHS: seen}
        if self._paged:
            parts = [(1, np.dtype(np.int8))]
            arrays["blockTable"], (pool,) = paged_cache(
                rng, keys, parts, block_size=size.block_size
            )
            key = pool.shape[:2]
        return arrays, {"query": query, "key": key}

    def _drawn(self, arrays: Arrays) -> Arrays:
        """Those that this mode has a slot for, in order."""
        return {name: arrays[name] for name in self.inputs if name in arrays}


class Windowed(Sparse):
    """The parameters of DeepSeek-V3.2's calls."""

    layout_query: str = param("BSND", Text(), "BSND or TND.")
    layout_key: str = param("BSND", Text(), "The query's, or PA_BSND for a paged cache.")
    sparse_mode: int = param(3, Int(), "0 sees every key. 3 is causal, from the last key back.")
    pre_tokens: int = param(MAX, Int(64), "Must keep its default.")
    next_tokens: int = param(MAX, Int(64), "Must keep its default.")

    @property
    def _layouts(self) -> tuple[str, str]:
        return self.layout_query, self.layout_key

    @property
    def _causal(self) -> bool:
        return self.sparse_mode == 3

    @property
    def rules(self) -> Rules:
        layouts = "layout_query in ('BSND', 'TND') and layout_key in (layout_query, 'PA_BSND')"
        return [
            Require("layouts", layouts, "Pass the layouts that query and key have."),
            Require("sparse-mode", "sparse_mode in (0, 3)", "Pass 3 for causal attention."),
            Require("window", "pre_tokens == next_tokens == 2**63 - 1", "Leave them out."),
            PAGE_SIZES,
        ]


class Masked(Sparse):
    """The parameters of the later indexers, for which a key may stand for several tokens."""

    layout_q: str = param("TND", Text(), "BSND or TND.")
    layout_k: str = param("PA_BBND", Text(), "The query's, or PA_BBND for a paged cache.")
    mask_mode: int = param(3, Int(), "0 sees every key. 3 sees those whose tokens have all come.")

    @property
    def _layouts(self) -> tuple[str, str]:
        return self.layout_q, self.layout_k

    @property
    def _causal(self) -> bool:
        return self.mask_mode == 3

    @property
    def rules(self) -> Rules:
        layouts = "layout_q in ('BSND', 'TND') and layout_k in (layout_q, 'PA_BBND')"
        return [
            Require("layouts", layouts, "Pass the layouts that query and key have."),
            Require("mask-mode", "mask_mode in (0, 3)", "Pass 3 for causal attention."),
            PAGE_SIZES,
        ]


def sample_lengths(size: SimpleNamespace) -> tuple[np.ndarray, np.ndarray]:
    """Each request's queries and keys."""
    keys = lengths_array(size.lengths, "lengths")
    return lengths_array(size.q_lengths, "q_lengths", len(keys)), keys
