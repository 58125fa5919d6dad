"""SelfAttention in the one mode that `_npu_flash_attention` uses."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from sim_npu.gate import Call, Rule, Signature, Slot, Stage, host_data, parameter, shapes
from sim_npu.gate.signature import Problem
from sim_npu.ops.attention.dense import attend_dense
from sim_npu.ops.attention.dense_masks import MASK_CONVENTION, check_convention, mask_bias
from sim_npu.ops.attention.sequences import (
    KEY_OVERRUN,
    NEGATIVE_LENGTH,
    SURPLUS_ROWS,
    TOKEN_OVERRUN,
    check_key_rows,
    check_tokens,
    written_rows,
)
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define.params import Choice, Float, Int, param
from sim_npu.ops.define.poison import POISONED_KEY, check_dense_keys, more
from sim_npu.ops.define.protocol import Arrays, Check, Cost, Hazard, Operator, Tolerance, Write
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.samples import SCORE_SPREAD, lengths_array, normal
from sim_npu.ops.define.unmodelled import only, only_defaults
from sim_npu.reference.attention import general as oracle
from sim_npu.tensor import DType, TensorDesc

__all__ = ["SelfAttention"]

_LONGEST_SAMPLE = 16384
_OTHER_PARAMETERS = {
    **dict.fromkeys(("quantType", "batchRunStatusEnable", "isTriuMask", "kernelType"), 0),
    **dict.fromkeys(("clampType", "kvcacheCfg", "scaleType", "inputLayout"), 0),
    **dict.fromkeys(("mlaVHeadSize", "cacheType", "windowSize"), 0),
    "outDataType": -1,
    "qScale": 1,
}
_TABLE = tuple(
    {"half": half, "mask": mask}
    for half in (DType.FLOAT16, DType.BF16)
    for mask in (half, DType.BOOL)
)

BOOL_MASK = Check(
    "self-attention.bool-mask",
    "error",
    "The mask is bool, which is reported to hang the device.",
    "Pass a mask of the query's dtype that hides with -inf in float16, and with 1 in bf16.",
)
MASK_OVERREAD = Check(
    "self-attention.mask-overread",
    "error",
    "A sequence is longer than the mask is high or wide.",
    "Build the mask for the longest sequence.",
)


class CalcType(Choice):
    UNDEFINED = 0
    PA_ENCODER = 3


class MaskType(Choice):
    UNDEFINED = 0
    NORM = 1


@register
@dataclass(frozen=True, kw_only=True)
class SelfAttention(Operator):
    """Attention of packed sequences to themselves, under a mask; behind `_npu_flash_attention`.

    Query `i` and key `j` of a sequence get `mask[i, j]`, and nothing else makes it causal. A
    float16 mask is added to the scores; a bf16 one is multiplied by -3e38 first. Only `pa_encoder`
    with a `norm` mask is modelled: ATB's other modes and parameters raise `UnsupportedError`. The
    rules here are those that the arithmetic needs, and their statuses are inferred.
    """

    head_num: int = param(0, Int(), "Query heads.")
    kv_head_num: int = param(0, Int(), "Key and value heads; 0 means headNum.")
    qk_scale: float = param(1.0, Float(), "Multiplies the scores; no 1/sqrt(d) is implied.")
    calc_type: int | str = param(
        CalcType.UNDEFINED, Int(choices=CalcType), "Only pa_encoder is modelled."
    )
    mask_type: int | str = param(
        MaskType.UNDEFINED, Int(choices=MaskType, prefix="mask_type"), "Only norm is modelled."
    )

    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "encoder": {"head_num": 2, "qk_scale": 192**-0.5, "calc_type": 3, "mask_type": 1}
    }
    checks: ClassVar[tuple[Check, ...]] = (
        *(BOOL_MASK, NEGATIVE_LENGTH, TOKEN_OVERRUN, SURPLUS_ROWS, KEY_OVERRUN),
        *(MASK_OVERREAD, MASK_CONVENTION, POISONED_KEY),
    )
    reuses_plan: ClassVar[bool] = False  # The plan is the lengths.

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        only_defaults(cls.__name__, values, _OTHER_PARAMETERS)
        return super().from_json(values)

    @property
    def _key_heads(self) -> int:
        return self.kv_head_num or self.head_num

    def creation_rules(self) -> Iterator[Rule]:
        heads, kv_heads = self.head_num, self.kv_head_num
        modelled = (self.calc_type, self.mask_type) == (CalcType.PA_ENCODER, MaskType.NORM)
        yield only(
            "self-attention.mode",
            "for calcType pa_encoder (3) and maskType norm (1) on an Atlas A2 or A3 chip",
            lambda call: (
                not (modelled and call.chip.family == "Ascend910B")
                and f"{self.calc_type} and {self.mask_type} on {call.chip.name}"
            ),
            Stage.CREATE,
        )
        fix = "Pass the number of query heads."
        yield parameter("self-attention.heads", "headNum > 0", heads > 0, f"{heads}", fix)
        yield parameter(
            "self-attention.kv-heads",
            "a kvHeadNum that is 0 or a positive divisor of headNum",
            kv_heads == 0 or (kv_heads > 0 and heads % kv_heads == 0),
            f"{kv_heads} for {heads}",
            "Give every key head the same number of query heads.",
        )

    def signature(self) -> Signature:
        inputs = (
            Slot("query", "[tokens, heads, width]"),
            Slot("key", "[tokens, kv heads, width]"),
            Slot("value", "[tokens, kv heads, value width]"),
            Slot("mask", "[longest or more, longest or more], or one a sequence", "mask"),
            Slot("seqLen", "[batch]", DType.INT32, host=True),
        )
        outputs = (Slot("output", "[tokens, heads, value width]", rows_from=("query",)),)
        return Signature(self.name, inputs, outputs, tuple(self._rules()), _TABLE)

    def _rules(self) -> Iterator[Rule]:
        def other_layout(call: Call) -> Problem:
            for slot, rank in (("query", 3), ("key", 3), ("value", 3), ("seqLen", 1)):
                if call[slot].rank != rank:
                    return f"{slot} {list(call[slot].shape)}"
            mask, batch = call["mask"].shape, call.dim("seqLen", 0)
            return (
                mask[:-2] not in ((), (1,), (1, 1), (batch,), (batch, 1)) and f"mask {list(mask)}"
            )

        text = "for [tokens, heads, width], one row of lengths and a mask that all heads share"
        yield only("self-attention.layout", text, other_layout)
        yield shapes(
            "self-attention.shapes",
            "Give the query headNum heads, and a key of its width and a value for each kv head.",
            query=f"T {self.head_num} D",
            key=f"N {self._key_heads} D",
            value=f"N {self._key_heads} V",
            mask="* * | * * * | * * * *",
        )
        fix = "Give it the query's tokens and heads, and the value's width."
        output = f"T {self.head_num} V"
        yield shapes("self-attention.output", fix, stage=Stage.SETUP, output=output)
        yield host_data("self-attention.host-lengths", "seqLen")

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [replace(call["query"], shape=(*call["query"].shape[:2], call.dim("value", 2)))]

    def plan(self, call: Call) -> np.ndarray:
        return call.host("seqLen").astype(np.int64)

    def sanitize(self, call: Call, plan: np.ndarray) -> Iterator[Hazard]:
        label, mask = call.label("mask"), call["mask"]
        if mask.dtype is DType.BOOL:
            yield BOOL_MASK.found(call, f"{label}: is bool, which is reported to hang the device")
        if (negative := np.flatnonzero(plan < 0)).size:
            problem = f"sequence {negative[0]} has length {plan[negative[0]]}{more(negative.size)}"
            yield NEGATIVE_LENGTH.found(call, f"{call.label('seqLen')}: {problem}")
        yield from check_tokens(call, "query", plan)
        rows, ends = call.dim("key", 0), np.cumsum(plan)
        yield from check_key_rows(call, "key", rows, ends)
        if (long := np.flatnonzero(plan > min(mask.shape[-2:]))).size:
            problem = f"is {list(mask.shape)}, but sequence {long[0]} has length {plan[long[0]]}"
            yield MASK_OVERREAD.found(call, f"{label}: {problem}{more(long.size)}", long)
        yield from check_convention(call, "mask")
        yield from check_dense_keys(call, ("key", "value"), rows, ends - plan, ends)

    def compute(self, call: Call, plan: np.ndarray, spoiled: Collection[int]) -> dict[str, Write]:
        owner = np.repeat(np.arange(len(plan)), plan)
        first = (np.cumsum(plan) - plan)[owner]
        height, width = call["mask"].shape[-2:]
        mask = call.array("mask").reshape(-1, width)
        row = ranks_within(plan) + owner * height * (len(mask) > height)
        query, key, value = map(call.array, ("query", "key", "value"))
        out, lse = attend_dense(
            query,
            None,
            key,
            None,
            value,
            start=first,
            stop=first + plan[owner] * ~np.isin(owner, list(spoiled)),
            scale=self.qk_scale,
            bias=mask_bias(mask, row, first),
        )
        out[lse == -np.inf] = np.nan  # A softmax over no key divides 0 by 0.
        return {"output": written_rows(out, len(query), plan, plan > 0, spoiled)}

    def cost(self, call: Call, plan: np.ndarray) -> Cost:
        pairs = sum(length * length for length in plan.clip(0).tolist())
        widths = call.dim("key", 2) + call.dim("value", 2)
        return Cost(2 * self.head_num * widths * pairs, super().cost(call, plan).bytes)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `lengths`, `width` and `value_width`. The mask is causal."""
        return self._sample(rng, dtype, **sizes)

    def _sample(
        self,
        rng: np.random.Generator,
        dtype: np.dtype,
        *,
        lengths: Any = (20, 5),
        width: int = 192,
        value_width: int = 128,
    ) -> Arrays:
        lengths = lengths_array(lengths, "lengths")
        tokens, longest = int(lengths.sum()), int(lengths.max())
        if min(longest, width, value_width) < 1 or longest > _LONGEST_SAMPLE:
            raise ValueError(
                f"Widths must be positive, and the longest length 1 to {_LONGEST_SAMPLE}."
            )
        spread = SCORE_SPREAD / (abs(self.qk_scale) or 1) / width**0.5
        hides = -np.inf if dtype == np.float16 else 1
        return {
            "query": normal(rng, (tokens, self.head_num, width), dtype, spread),
            "key": normal(rng, (tokens, self._key_heads, width), dtype),
            "value": normal(rng, (tokens, self._key_heads, value_width), dtype),
            "mask": np.triu(np.full((longest, longest), hides, dtype), 1),
            "seqLen": lengths,
        }

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [oracle.masked_self(*inputs.values(), scale=self.qk_scale)]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return Tolerance.of_attention(descs["query"].dtype)
