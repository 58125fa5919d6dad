"""PagedAttention in its MLA configuration, behind `_npu_paged_attention_mla`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from sim_npu.errors import UnsupportedError
from sim_npu.gate import (
    Call,
    Rule,
    Signature,
    Slot,
    Stage,
    host_data,
    parameter,
    ranks,
    require,
    shapes,
)
from sim_npu.gate.rules import DIM, RT_FAIL
from sim_npu.ops.attention.paged import attend_paged
from sim_npu.ops.attention.sequences import NEGATIVE_LENGTH, SURPLUS_ROWS, written_rows
from sim_npu.ops.cache.slots import UNWRITTEN_SLOT, WRONG_LAYOUT, check_caches
from sim_npu.ops.cache.tables import BLOCK_ID, TABLE_WIDTH, check_table
from sim_npu.ops.define.params import Float, Int, param
from sim_npu.ops.define.poison import POISONED_INDEX, more
from sim_npu.ops.define.protocol import (
    Arrays,
    Case,
    Check,
    Cost,
    Hazard,
    Operator,
    Tolerance,
    Write,
    chip_rule,
)
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.samples import SCORE_SPREAD, lengths_array, normal, paged_cache
from sim_npu.ops.define.unmodelled import only, only_defaults
from sim_npu.reference.attention import general as oracle
from sim_npu.tensor import DType, TensorDesc

__all__ = ["PagedAttention"]

MAX_WIDTH = 576
MAX_BATCH = 8192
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
@dataclass(frozen=True, kw_only=True)
class PagedAttention(Operator):
    """Decode over one fused cache, whose leading `mlaVHeadSize` channels are also the values.

    It takes any number of heads and more block sizes than MultiLatentAttention. A request of
    length 0 owns no row of the query or the output: later requests move up, and the last rows
    stay unwritten. Separate value caches, masks, quantisation and the rest of ATB's parameters
    raise `UnsupportedError`.
    """

    head_num: int = param(0, Int(), "Query heads.")
    qk_scale: float = param(1.0, Float(), "Multiplies the scores. It is never checked.")
    kv_head_num: int = param(0, Int(), "Must be 1.")
    mla_v_head_size: int = param(0, Int(), "How many leading channels of a key are its value.")

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "mla": {"head_num": 16, "kv_head_num": 1, "qk_scale": 192**-0.5, "mla_v_head_size": 512}
    }
    checks: ClassVar[tuple[Check, ...]] = (
        *(NEGATIVE_LENGTH, MISSING_ROWS, SHIFTED_ROWS, SURPLUS_ROWS, TABLE_WIDTH, BLOCK_ID),
        *(POISONED_INDEX, UNWRITTEN_SLOT, WRONG_LAYOUT),
    )
    reuses_plan: ClassVar[bool] = False  # The plan is the lengths.

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        only_defaults(cls.__name__, values, _OTHER_PARAMETERS)
        params = super().from_json(values)
        if not params.mla_v_head_size:
            raise UnsupportedError(f"{cls.__name__} is modelled only with mlaVHeadSize above 0.")
        return params

    def creation_rules(self) -> Iterator[Rule]:
        heads, width = self.head_num, self.mla_v_head_size
        fix = "Pass the number of query heads."
        yield parameter("paged-attention.heads", "headNum > 0", heads > 0, f"{heads}", fix)
        yield parameter(
            "paged-attention.kv-heads",
            "kvHeadNum 1",
            self.kv_head_num == 1 or not width,
            f"{self.kv_head_num}",
            "All heads share one latent cache: pass 1.",
        )
        yield parameter(
            "paged-attention.value-width",
            f"mlaVHeadSize 0 to {MAX_WIDTH}",
            0 <= width <= MAX_WIDTH,
            f"{width}",
            "Pass the width of the latent, such as 512.",
        )
        yield chip_rule("paged-attention.chip")

    def signature(self) -> Signature:
        cache = "[blocks, block size, 1, width]"
        inputs = [
            Slot("query", "[batch, heads, width]"),
            Slot("keyCache", cache),
            Slot("blockTables", "[batch, table width]", DType.INT32),
            Slot("contextLens", "[batch]", DType.INT32, host=True),
        ]
        outputs = (Slot("attnOut", "[batch, heads, mlaVHeadSize]", rows_from=("query",)),)
        if self.mla_v_head_size:
            return Signature(self.name, tuple(inputs), outputs, tuple(self._rules()))
        inputs.insert(2, Slot("valueCache", cache))
        limit = only("paged-attention.fused", "with mlaVHeadSize above 0", lambda _: "0")
        return Signature(self.name, tuple(inputs), outputs, (limit,), checked=False)

    def _rules(self) -> Iterator[Rule]:
        values = self.mla_v_head_size
        fix = "Tokens come first, without a batch axis; the cache keeps its head axis of 1."
        yield ranks("paged-attention.ranks", fix, query=3, keyCache=4, blockTables=2, contextLens=1)
        fix = "Join the latent and the rotary part, in the query as in the cache."
        yield shapes("paged-attention.widths", fix, query="* H D", keyCache="* * * D")
        yield require(
            "paged-attention.width",
            f"a width from mlaVHeadSize ({values}) to {MAX_WIDTH}",
            lambda call: (
                not values <= (width := call.dim("keyCache", 3)) <= MAX_WIDTH and f"{width}"
            ),
            "A key is its value followed by the rotary part.",
            status=DIM,
            slot="keyCache",
        )
        yield require(
            "paged-attention.batch-limit",
            f"at most {MAX_BATCH} requests",
            lambda call: (batch := call.dim("contextLens", 0)) > MAX_BATCH and f"{batch}",
            "Split the batch.",
            status=DIM,
            slot="contextLens",
        )

        def oversized(call: Call) -> str | None:
            _, size, _, width = call["keyCache"].shape
            special = (size, width, values) == (256, 576, 512) and self.head_num in (16, 32)
            return f"{size}" if size > 128 and width > 256 and not special else None

        yield require(
            "paged-attention.block-size",
            "a block size of at most 128 for keys over 256 wide (or 256, for 16 or 32 heads, keys "
            "of 576 and values of 512)",
            oversized,
            "Use blocks of 128 tokens.",
            status=DIM,
            slot="keyCache",
        )
        fix = "Give it the query's heads, each mlaVHeadSize wide."
        yield shapes("paged-attention.output", fix, stage=Stage.SETUP, attnOut=f"* H {values}")
        yield host_data("paged-attention.host-lengths", "contextLens")
        yield shapes(
            "paged-attention.head-counts",
            "The query has headNum heads, and the cache one.",
            status=RT_FAIL,
            stage=Stage.HOST,
            query=f"* {self.head_num} *",
            keyCache="* * 1 *",
        )
        yield require(
            "paged-attention.block-alignment",
            "a block size that is a multiple of 16",
            lambda call: (size := call.dim("keyCache", 1)) % 16 != 0 and f"{size}",
            "Use blocks of 128 tokens.",
            stage=Stage.PLAN,
            slot="keyCache",
        )

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        query = call["query"]
        return [replace(query, shape=(*query.shape[:2], self.mla_v_head_size))]

    def plan(self, call: Call) -> np.ndarray:
        return call.host("contextLens").astype(np.int64)

    def sanitize(self, call: Call, plan: np.ndarray) -> Iterator[Hazard]:
        label, rows = call.label("contextLens"), call.dim("query", 0)
        if (negative := np.flatnonzero(plan < 0)).size:
            problem = f"sequence {negative[0]} has length {plan[negative[0]]}{more(negative.size)}"
            yield NEGATIVE_LENGTH.found(call, f"{label}: {problem}")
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
        lengths = np.pad(plan, (0, len(table)))[: len(table)]
        for hazard in check_table(call, "blockTables", table, lengths, *call["keyCache"].shape[:2]):
            lengths[list(hazard.spoils or ())] = 0
            yield hazard
        yield from check_caches(call, ("keyCache",), table, lengths, nz=False)

    def compute(self, call: Call, plan: np.ndarray, spoiled: Collection[int]) -> dict[str, Write]:
        if not (live := np.flatnonzero(plan)).size:
            return {}
        counts = (plan[: live[-1] + 1] > 0).astype(np.int64)
        out, _ = attend_paged(
            call.bits("query"),
            None,
            call.bits("keyCache"),
            None,
            call.array("blockTables"),
            counts,
            np.where(np.isin(live, list(spoiled)), 0, plan[live]),
            scale=self.qk_scale,
            value_width=self.mla_v_head_size,
        )
        return {"attnOut": written_rows(out, call.dim("query", 0), counts, counts > 0, spoiled)}

    def cost(self, call: Call, plan: np.ndarray) -> Cost:
        keys, width = int(plan.clip(0).sum()), call.dim("keyCache", 3)
        moved = keys * width * call["keyCache"].dtype.atb_size
        moved += call["query"].nbytes + call["attnOut"].nbytes
        return Cost(2 * self.head_num * (width + self.mla_v_head_size) * keys, moved)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `lengths`, `width`, `block_size`, `blocks` and `table_width`."""
        return self._sample(rng, dtype, **sizes)

    def _sample(
        self,
        rng: np.random.Generator,
        dtype: np.dtype,
        *,
        lengths: Any = (130, 5),
        width: int = MAX_WIDTH,
        block_size: int = 128,
        **pool: Any,
    ) -> Arrays:
        lengths = lengths_array(lengths, "lengths")
        if min(width, block_size) < 1:
            raise ValueError(f"width and block_size must be positive, got {width}, {block_size}.")
        table, (cache,) = paged_cache(rng, lengths, [(width, dtype)], block_size=block_size, **pool)
        spread = SCORE_SPREAD / (abs(self.qk_scale) or 1) / width**0.5
        query = normal(rng, (len(lengths), self.head_num, width), dtype, spread)
        return {"query": query, "keyCache": cache, "blockTables": table, "contextLens": lengths}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        given, width = inputs.values(), self.mla_v_head_size
        return [oracle.fused_paged(*given, scale=self.qk_scale, value_width=width)]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return Tolerance.of_attention(descs["query"].dtype)

    def case_data(self, case: Case) -> Arrays:
        if case.kind("blockTables") != "customize":
            return {}
        blocks, shape = case.descs["keyCache"].shape[0], case.descs["blockTables"].shape
        return {"blockTables": case.rng.integers(0, blocks, shape, np.int32)}
