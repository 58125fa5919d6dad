"""SelfAttention as a prefix encoder: new tokens attend to a paged cache that already holds them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Stage, host_data, require
from sim_npu.gate.signature import Problem
from sim_npu.ops.attention import sequences
from sim_npu.ops.attention.dense import check_triangle, mask_bias
from sim_npu.ops.attention.prefill import first_wrong
from sim_npu.ops.cache.slots import UNWRITTEN_SLOT, WRONG_LAYOUT, check_caches
from sim_npu.ops.cache.tables import BLOCK_ID, TABLE_WIDTH, check_table, runs
from sim_npu.ops.define import Require, Rules, T, Tensors
from sim_npu.ops.define.poison import POISONED_INDEX
from sim_npu.ops.define.protocol import Arrays
from sim_npu.ops.define.samples import check_shapes, lengths_array, normal, paged_cache
from sim_npu.tensor.buffer import Data

SIDE = 128
"""The mask is a square of this side, laid over each diagonal block of a sequence's new tokens."""
_CACHES = ("key", "value")
_STEP_KEYS = 8192
_SHAPES = "Check the head counts, and give each sequence both its lengths and a row of the table."
_TRIANGLE = "Pass the 128 x 128 upper triangle: -inf in float16, 1 in bf16, and 0 elsewhere."

MASK_PATTERN = Check(
    "self-attention.mask-pattern",
    "warning",
    "A compressed mask is not the causal triangle, which the device assumes when it skips tiles.",
    _TRIANGLE,
)
CHECKS = (MASK_PATTERN, TABLE_WIDTH, BLOCK_ID, POISONED_INDEX, UNWRITTEN_SLOT, WRONG_LAYOUT)
SIZES = {"lengths": (20, 5), "cached": 128, "width": 128, "block_size": 128}
RANKS = {"query": 3, "key": 4, "value": 4, "seqLen": 1}
INPUTS: Tensors = {
    "query": T("tokens head_num width", fix=_SHAPES),
    "key": T("blocks block_size kv_heads width"),
    "value": T("blocks block_size kv_heads value_width"),
    "blockTables": T("table_rows table_width", "int32"),
    "mask": T(f"{SIDE} {SIDE}", "query", shape_rule="mask-shape", fix=_TRIANGLE),
    "seqLen": T("batch", "int32", host=True),
    "kvSeqLen": T("batch", "int32", host=True),
}


@dataclass(frozen=True)
class Plan:
    """Each sequence's new tokens, and all its keys. One without new tokens reads no key."""

    queries: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, call: Call) -> "Plan":
        queries, keys = _lengths(call)
        return cls(queries, keys * (queries > 0))

    @property
    def pairs(self) -> int:
        """Of a query and a key that it sees."""
        counts = zip(self.queries.tolist(), self.keys.tolist(), strict=True)
        return sum(new * keys - new * (new - 1) // 2 for new, keys in counts)


def _lengths(call: Call) -> tuple[np.ndarray, np.ndarray]:
    return call.host("seqLen").astype(np.int64), call.host("kvSeqLen").astype(np.int64)


def _misfit_lengths(call: Call) -> Problem:
    queries, keys = lengths = _lengths(call)
    return first_wrong(lengths, (queries < 0) | (queries > keys))


RULES: Rules = (
    "mask-shape",
    Require("prefix-width", "max(width, value_width) <= 128", "Use fused infer attention."),
    Require("block-size", "block_size <= 128 and block_size % 16 == 0", "Use blocks of 128."),
    Require("table-rows", "table_rows >= batch", "Give each sequence a row of the block table."),
    host_data("self-attention.host-key-lengths", "kvSeqLen"),
    require(
        "self-attention.lengths",
        "0 <= seqLen <= kvSeqLen",
        _misfit_lengths,
        "Count each sequence's new tokens in seqLen, and all its keys, with those, in kvSeqLen.",
        stage=Stage.PLAN,
        slot="seqLen",
    ),
)


def sanitize(call: Call, plan: Plan) -> Iterator[Hazard]:
    yield from sequences.check_tokens(call, "query", plan.queries)
    if not (side := min(plan.queries.max(), SIDE)):
        return
    yield from check_triangle(call, MASK_PATTERN, SIDE, np.full(side, side))
    table = call.array("blockTables")
    lengths = np.pad(plan.keys, (0, len(table) - len(plan.keys)))
    for hazard in check_table(call, "blockTables", table, lengths, *call["key"].shape[:2]):
        lengths[list(hazard.spoils or ())] = 0
        yield hazard
    yield from check_caches(call, _CACHES, table, lengths, nz=False)


def steps(call: Call, plan: Plan, spoiled: Collection[int]) -> Iterator[dict[str, Any]]:
    """What `attend_dense` needs, for a few sequences at a time unless they are on a card.

    Each gets a copy of its pages, so a prefix that they share can far outgrow the cache.
    """
    step = plan.keys.cumsum() // _STEP_KEYS * (not call.on_card)
    query, tops = call.data("query"), plan.queries.cumsum() - plan.queries
    for own in (step == each for each in np.unique(step[plan.queries > 0])):
        keys = _keys(call, Plan(plan.queries * own, plan.keys * own), spoiled)
        yield {"q": query[tops[own][0] :], **keys}


def _keys(call: Call, plan: Plan, spoiled: Collection[int]) -> dict[str, Any]:
    keys = plan.keys * ~np.isin(np.arange(len(plan.keys)), list(spoiled))
    size, table = call.dim("key", 1), call.array("blockTables")[: len(keys)]
    counts = -(-keys // size)
    pages = table[np.arange(table.shape[1]) < counts[:, None]]
    owner, place = runs(plan.queries)
    first = ((counts.cumsum() - counts) * size)[owner]
    diagonal = first + (plan.keys - plan.queries)[owner] + place // SIDE * SIDE
    key, value = (_gathered(call, slot, pages) for slot in _CACHES)
    return {
        "k": key,
        "v": value,
        "start": first,
        "stop": np.minimum(diagonal + SIDE, first + keys[owner]),
        "bias": mask_bias(call.data("mask"), place % SIDE, diagonal),
    }


def _gathered(call: Call, slot: str, pages: np.ndarray) -> Data:
    desc = call[slot]
    pages = pages if pages.size else np.zeros(1, pages.dtype)  # A kernel needs a row.
    rows = call.buffer(slot).data_rows(pages, desc.numel // desc.shape[0], desc.dtype.numpy)
    return rows.reshape(-1, *desc.shape[2:])


def draw(
    rng: np.random.Generator,
    dtype: np.dtype,
    size: SimpleNamespace,
    heads: tuple[int, int],
    scale: float,
) -> Arrays:
    """`lengths` counts the new tokens, and `cached` those before them."""
    queries = lengths_array(size.lengths, "lengths")
    keys = queries + lengths_array(np.broadcast_to(size.cached, queries.shape), "cached")
    shape = int(queries.sum()), heads[0], size.width
    check_shapes(vars(size), [(*shape, size.block_size)])
    parts = [(heads[1] * size.width, dtype)] * len(_CACHES)
    table, pools = paged_cache(
        rng, keys, parts, block_size=size.block_size, blocks=None, table_width=None
    )
    caches = (each.reshape(*each.shape[:2], heads[1], size.width) for each in pools)
    query = normal(rng, shape, dtype, sequences.query_spread(scale, size.width))
    mask = sequences.causal_mask(SIDE, dtype)
    return dict(zip(INPUTS, (query, *caches, table, mask, queries, keys), strict=True))
