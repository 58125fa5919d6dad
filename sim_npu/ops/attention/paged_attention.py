"""PagedAttention, behind `_npu_paged_attention` and `_npu_paged_attention_mla`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import ATB, Call, Sizes, Stage, host_data, ranks
from sim_npu.gate.rules import INFERRED, PARAM, RT_FAIL
from sim_npu.ops.attention import sequences
from sim_npu.ops.attention.paged import attend_grouped, attend_paged, attention_kind
from sim_npu.ops.attention.sequences import NEGATIVE_LENGTH, SURPLUS_ROWS, written_rows
from sim_npu.ops.cache.slots import UNWRITTEN_SLOT, WRONG_LAYOUT, check_caches
from sim_npu.ops.cache.tables import BLOCK_ID, TABLE_WIDTH, check_table, compacted
from sim_npu.ops.define import Declared, Require, Rules, T, Tensors, register
from sim_npu.ops.define.params import Float, Int, param
from sim_npu.ops.define.poison import POISONED_INDEX
from sim_npu.ops.define.protocol import Arrays, Case, Cost, Tolerance, Write, chip_rule
from sim_npu.ops.define.samples import check_shapes, lengths_array, normal, paged_cache
from sim_npu.ops.define.unmodelled import only_defaults
from sim_npu.ops.define.values import Shapes
from sim_npu.reference.attention import general as oracle
from sim_npu.tensor import TensorDesc

_OTHER_PARAMETERS = {
    **dict.fromkeys(("maskType", "batchRunStatusEnable", "quantType", "hasQuantOffset"), 0),
    **dict.fromkeys(("compressType", "calcType", "scaleType", "inputLayout"), 0),
    "outDataType": -1,
    "qScale": 1,
}

MISSING_ROWS = Check(
    "paged-attention.missing-rows",
    "error",
    "A request that has keys has no row in the query or in the block table.",
    "Give one length, one query row and one table row a request.",
)
SHIFTED_ROWS = Check(
    "paged-attention.shifted-rows",
    "warning",
    "A request of length 0 owns no row, so later requests use the rows of earlier ones.",
    "Put padding last, or give it a length of 1.",
)


@register
class PagedAttention(Declared):
    """Decode over paged keys and values, whose heads may each serve several query heads.

    With `mlaVHeadSize` there is one fused cache, whose leading channels are also the values. That
    takes any number of heads and more block sizes than MultiLatentAttention. A request of
    length 0 owns no row of the query or the output: later requests move up, and the last rows
    stay unwritten. Masks, quantisation and the rest of ATB's parameters raise `UnsupportedError`.
    """

    head_num: int = param(0, Int(), "Query heads.")
    qk_scale: float = param(1.0, Float(), "Multiplies the scores. It is never checked.")
    kv_head_num: int = param(0, Int(), "Key and value heads; 0 means headNum. 1 for a fused cache.")
    mla_v_head_size: int = param(0, Int(), "How many leading channels of a key are its value.")

    modes = {
        "mla": {"head_num": 16, "kv_head_num": 1, "qk_scale": 192**-0.5, "mla_v_head_size": 512},
        "gqa": {"head_num": 6, "kv_head_num": 2, "qk_scale": 128**-0.5},
    }
    checks = (
        *(NEGATIVE_LENGTH, MISSING_ROWS, SHIFTED_ROWS, SURPLUS_ROWS, TABLE_WIDTH, BLOCK_ID),
        *(POISONED_INDEX, UNWRITTEN_SLOT, WRONG_LAYOUT),
    )
    dialect, spaced = ATB, ("keyCache", "valueCache")
    sizes = {
        "lengths": (130, 5),
        "width": None,
        "block_size": 128,
        "blocks": None,
        "table_width": None,
    }
    outputs = {"attnOut": T("rows heads value_width", rows_from=("query",))}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        only_defaults(cls.__name__, values, _OTHER_PARAMETERS)
        return super().from_json(values)

    @property
    def _caches(self) -> tuple[str, ...]:
        return ("keyCache",) if self.mla_v_head_size else ("keyCache", "valueCache")

    def known_axes(self, shapes: Shapes) -> Sizes:
        return {"value_width": self.mla_v_head_size} if self.mla_v_head_size else {}

    @property
    def inputs(self) -> Tensors:
        fix = "Join the latent and the rotary part, in the query as in the cache."
        fix = fix if self.mla_v_head_size else "Give both caches the same blocks and heads."
        values = T("blocks block_size kv_heads value_width", shape_rule="widths")
        return {
            "query": T("rows heads width", shape_rule="widths", fix=fix),
            "keyCache": T("blocks block_size kv_heads width", shape_rule="widths"),
            **({} if self.mla_v_head_size else {"valueCache": values}),
            "blockTables": T("* table_width", "int32", shape_rule=None),
            "contextLens": T("batch", "int32", host=True, shape_rule=None),
        }

    @property
    def rules(self) -> Rules:
        fix = "Tokens come first, without a batch axis; a cache keeps its head axis, even of 1."
        special = "(block_size, width, mla_v_head_size) == (256, 576, 512) and head_num in (16, 32)"
        blocks, output = "Use blocks of 128 tokens.", "attnOut.shape[1:] == (heads, value_width)"
        if self.mla_v_head_size:
            heads = Require("kv-heads", "kv_head_num == 1", "All heads share one cache.")
            limits = [
                Require("width", "mla_v_head_size <= width <= 576", "A key starts with its value."),
                Require("batch-limit", "batch <= 8192", "Split the batch."),
                Require("block-size", f"block_size <= 128 or width <= 256 or {special}", blocks),
            ]
        else:
            divides = "kv_head_num >= 0 and head_num % (kv_head_num or 1) == 0"
            heads = Require("kv-heads", divides, "Give each key head as many query heads.")
            limits = [
                Require("width", "width <= 576 and value_width <= 576", "Split the heads."),
                Require(
                    "block-size", "block_size <= 128 or max(width, value_width) <= 256", blocks
                ),
            ]
        caches: dict[str, Any] = dict.fromkeys(self._caches, 4)
        return [
            Require("heads", "head_num > 0", "Pass the number of query heads."),
            heads,
            Require("value-width", "0 <= mla_v_head_size <= 576", "Pass the width of the latent."),
            chip_rule("paged-attention.chip"),
            ranks("paged-attention.ranks", fix, query=3, **caches, blockTables=2, contextLens=1),
            "widths",
            *limits,
            Require("output", output, INFERRED, stage=Stage.SETUP),
            host_data("paged-attention.host-lengths", "contextLens"),
            Require(
                "head-counts",
                "(heads, kv_heads) == (head_num, kv_head_num or head_num)",
                "Correct headNum, or the cache.",
                status=RT_FAIL,
                stage=Stage.HOST,
            ),
            Require(
                "block-alignment", "block_size % 16 == 0", blocks, status=PARAM, stage=Stage.PLAN
            ),
        ]

    def plan(self, call: Call) -> Any:
        return call.host("contextLens").astype(np.int64)

    def sanitize(self, call: Call, plan: Any) -> Iterator[Hazard]:
        label, rows = call.label("contextLens"), call.dim("query", 0)
        yield from sequences.check_lengths(call, "contextLens", plan)
        if not (live := np.flatnonzero(plan)).size:
            return
        for slot, needed in (("query", live.size), ("blockTables", live[-1] + 1)):
            if needed > call.dim(slot, 0):
                problem = f"has {call.dim(slot, 0)} rows, but the lengths call for {needed}"
                yield MISSING_ROWS.found(call, f"{call.label(slot)}: {problem}")
        if live.size <= live[-1] and live.size < rows:
            moved = np.flatnonzero(live != np.arange(live.size))[0]
            problem = f"sequence {moved} has length 0, so sequence {live[moved]} uses row {moved}"
            yield SHIFTED_ROWS.found(call, f"{label}: {problem}")
        if rows > len(plan):
            problem = f"has {rows} rows for {len(plan)} sequences"
            yield SURPLUS_ROWS.found(call, f"{call.label('query')}: {problem}")
        table = call.array("blockTables")
        lengths = np.zeros(len(table), np.int64)
        lengths[: len(plan)] = plan[: len(table)]
        for hazard in check_table(call, "blockTables", table, lengths, *call["keyCache"].shape[:2]):
            lengths[list(hazard.spoils or ())] = 0
            yield hazard
        yield from check_caches(call, self._caches, table, lengths, nz=False)

    def compute(self, call: Call, plan: Any, spoiled: Collection[int]) -> dict[str, Write]:
        if not (live := np.flatnonzero(plan)).size:
            return {}
        counts = (plan[: live[-1] + 1] > 0).astype(np.int64)
        lengths = plan * ~np.isin(np.arange(len(plan)), list(spoiled)) if spoiled else plan
        call = compacted(call, self._caches, "blockTables", -(-lengths // call.dim("keyCache", 1)))
        table, visible = call.array("blockTables"), lengths[live]
        out: Any
        if self.mla_v_head_size:
            options: dict[str, Any] = {"scale": self.qk_scale, "value_width": self.mla_v_head_size}
            query, cache = call.bits("query"), call.bits("keyCache")
            out, _ = attend_paged(
                query, None, cache, None, table, counts, visible, stays=call.on_card, **options
            )
        else:
            pages, heads = call["keyCache"].shape[:2], call.dim("keyCache", 2)
            keys, values = (call.bits(s, (*pages, heads * call.dim(s, 3))) for s in self._caches)
            rows = call.data("query")[: live.size]
            out, _ = attend_grouped(
                rows, keys, values, table[live], 0 * live, visible, self.qk_scale, rows.dtype
            )
        return {"attnOut": written_rows(call, out, counts, counts > 0, spoiled)}

    def work_kind(self, call: Call, cost: Cost) -> str:
        return attention_kind(call, cost, "mla_decode" if self.mla_v_head_size else "")

    def cost(self, call: Call, plan: Any) -> Cost:
        keys, sizes = int(plan.clip(0).sum()), self.axes(call)
        pool = sum(call[slot].nbytes for slot in self._caches)
        moved = keys * pool // (sizes["blocks"] * sizes["block_size"])
        moved += call["query"].nbytes + call["attnOut"].nbytes
        return Cost(2 * self.head_num * (sizes["width"] + sizes["value_width"]) * keys, moved)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        lengths, heads = lengths_array(size.lengths, "lengths"), self.kv_head_num or self.head_num
        width = (576 if self.mla_v_head_size else 128) if size.width is None else size.width
        check_shapes(vars(size), [(width, size.block_size)])
        pool = {name: vars(size)[name] for name in ("block_size", "blocks", "table_width")}
        parts = [(heads * width, dtype)] * len(self._caches)
        table, pools = paged_cache(rng, lengths, parts, **pool)
        caches = (each.reshape(*each.shape[:2], heads, width) for each in pools)
        spread = sequences.query_spread(self.qk_scale, width)
        query = normal(rng, (len(lengths), self.head_num, width), dtype, spread)
        return dict(zip(self.inputs, (query, *caches, table, lengths), strict=True))

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.paged(inputs, self.qk_scale, self.mla_v_head_size)]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return Tolerance.of_attention(descs["query"].dtype)

    def case_data(self, case: Case) -> Arrays:
        if case.kind("blockTables") != "customize":
            return {}
        blocks, shape = case.descs["keyCache"].shape[0], case.descs["blockTables"].shape
        return {"blockTables": case.rng.integers(0, blocks, shape, np.int32)}
