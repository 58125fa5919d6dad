"""SelfAttention in the modes that the `_npu_flash_attention` calls use."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import ATB, Call, Sizes, Stage, host_data
from sim_npu.gate.rules import INFERRED
from sim_npu.gate.signature import Problem
from sim_npu.ops.attention import prefix_encoder, sequences
from sim_npu.ops.attention.arrays import filled
from sim_npu.ops.attention.dense import MASK_CONVENTION, attend_dense, check_convention, mask_bias
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define import Declared, Require, Rules, T, Tensors, Work, register
from sim_npu.ops.define.params import Choice, Float, Int, param
from sim_npu.ops.define.poison import POISONED_KEY, check_dense_keys, more
from sim_npu.ops.define.protocol import Arrays, Cost, Tolerance, Write
from sim_npu.ops.define.samples import lengths_array, normal
from sim_npu.ops.define.unmodelled import only, only_defaults
from sim_npu.ops.define.values import Shapes
from sim_npu.reference.attention import general as oracle
from sim_npu.tensor import DType, TensorDesc

_LONGEST_SAMPLE = 16384
_OTHER_PARAMETERS = {
    **dict.fromkeys(("quantType", "batchRunStatusEnable", "isTriuMask", "kernelType"), 0),
    **dict.fromkeys(("clampType", "kvcacheCfg", "scaleType", "inputLayout"), 0),
    **dict.fromkeys(("mlaVHeadSize", "cacheType", "windowSize"), 0),
    "outDataType": -1,
    "qScale": 1,
}
_PREFIX_PARAMETERS = {"isTriuMask": 1, "kernelType": 1}
"""What a prefix encoder is taken to do whether or not they say so: skip tiles, in float32."""
_RANKS = {"query": 3, "key": 3, "value": 3, "seqLen": 1}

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
    PREFIX_ENCODER = 4


class MaskType(Choice):
    UNDEFINED = 0
    NORM = 1
    NORM_COMPRESS = 3


@register
class SelfAttention(Declared):
    """Attention of packed sequences to themselves, under a mask; behind `_npu_flash_attention`.

    In `pa_encoder`, query `i` and key `j` of a sequence get `mask[i, j]`, and nothing else makes it
    causal. A float16 mask is added to the scores; a bf16 one is multiplied by -3e38 first.

    In `prefix_encoder`, the keys and values are paged caches that already hold the new tokens.
    `seqLen` counts those, and `kvSeqLen` all of a sequence's keys. The `norm_compress` mask is laid
    over each 128 new tokens and their own keys. Earlier keys are seen, and later ones are not.

    ATB's other modes and parameters raise `UnsupportedError`. The rules' statuses are inferred.
    """

    head_num: int = param(0, Int(), "Query heads.")
    kv_head_num: int = param(0, Int(), "Key and value heads; 0 means headNum.")
    qk_scale: float = param(1.0, Float(), "Multiplies the scores; no 1/sqrt(d) is implied.")
    calc_type: int | str = param(
        CalcType.UNDEFINED, Int(choices=CalcType), "Whether the keys are packed or paged."
    )
    mask_type: int | str = param(
        MaskType.UNDEFINED, Int(choices=MaskType, prefix="mask_type"), "Whether there is a mask."
    )

    modes = {
        "encoder": {"head_num": 2, "qk_scale": 192**-0.5, "calc_type": 3, "mask_type": 1},
        "unmasked": {"head_num": 4, "kv_head_num": 2, "qk_scale": 192**-0.5, "calc_type": 3},
        "prefix": {
            "head_num": 4,
            "kv_head_num": 2,
            "qk_scale": 128**-0.5,
            "calc_type": 4,
            "mask_type": 3,
        },
    }
    work = Work(kind="attention_prefill")
    checks = (
        *(BOOL_MASK, *sequences.CHECKS, MASK_OVERREAD, MASK_CONVENTION, POISONED_KEY),
        *prefix_encoder.CHECKS,
    )
    dialect = ATB
    outputs = {"output": T("tokens head_num value_width", rows_from=("query",))}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        implied = _PREFIX_PARAMETERS if values.get("calcType") == CalcType.PREFIX_ENCODER else {}
        others = {
            key: value for key, value in values.items() if (key, value) not in implied.items()
        }
        only_defaults(cls.__name__, others, _OTHER_PARAMETERS)
        return super().from_json(values)

    @property
    def _paged(self) -> bool:
        return self.calc_type == CalcType.PREFIX_ENCODER

    @property
    def sizes(self) -> Sizes:  # type: ignore[override]
        packed = {"lengths": (20, 5), "width": 192, "value_width": 128}
        return prefix_encoder.SIZES if self._paged else packed

    @property
    def inputs(self) -> Tensors:
        if self._paged:
            return prefix_encoder.INPUTS
        return {
            "query": T("tokens head_num width", fix="Give a key and a value for each kv head."),
            "key": T("keys kv_heads width"),
            "value": T("keys kv_heads value_width"),
            **({"mask": T("*masks height length", ("query", "bool"))} if self.mask_type else {}),
            "seqLen": T("batch", "int32", host=True),
        }

    def known_axes(self, shapes: Shapes) -> Sizes:
        return {"kv_heads": self.kv_head_num or self.head_num}

    @property
    def rules(self) -> Rules:
        def other_mode(call: Call) -> Problem:
            modelled = (self.calc_type, self.mask_type) in ((3, 0), (3, 1), (4, 3))
            modelled &= call.chip.family == "Ascend910B"
            return not modelled and f"{self.calc_type} and {self.mask_type} on {call.chip.name}"

        def other_layout(call: Call) -> Problem:
            for slot, rank in (prefix_encoder.RANKS if self._paged else _RANKS).items():
                if call[slot].rank != rank:
                    return f"{slot} {list(call[slot].shape)}"
            mask, batch = call["mask"].shape if self.mask_type else (), call.dim("seqLen", 0)
            shared = mask[:-2] in ((), (1,), (1, 1), (batch,), (batch, 1))
            return not shared and f"mask {list(mask)}"

        mode = (
            "for calcType pa_encoder (3) with maskType 0 or 1, or prefix_encoder (4) with 3, on an "
            "Atlas A2 or A3 chip"
        )
        layout = "for [tokens, heads, width], one row of lengths and a mask that all heads share"
        output = "output.shape == (tokens, head_num, value_width)"
        return [
            only("self-attention.mode", mode, other_mode, Stage.CREATE),
            *sequences.HEAD_RULES,
            only("self-attention.layout", layout, other_layout),
            "shapes",
            Require("width", "mask_type or max(width, value_width) <= 576", "Split the heads."),
            Require("output", output, INFERRED, stage=Stage.SETUP),
            host_data("self-attention.host-lengths", "seqLen"),
            *(prefix_encoder.RULES if self._paged else ()),
        ]

    def plan(self, call: Call) -> Any:
        return prefix_encoder.Plan.of(call) if self._paged else call.host("seqLen").astype(np.int64)

    def sanitize(self, call: Call, plan: Any) -> Iterator[Hazard]:
        return (prefix_encoder.sanitize if self._paged else self._sanitize_packed)(call, plan)

    def _sanitize_packed(self, call: Call, plan: np.ndarray) -> Iterator[Hazard]:
        if self.mask_type and call["mask"].dtype is DType.BOOL:
            problem = "is bool, which is reported to hang the device"
            yield BOOL_MASK.found(call, f"{call.label('mask')}: {problem}")
        yield from sequences.check_lengths(call, "seqLen", plan)
        yield from sequences.check_tokens(call, "query", plan)
        rows, ends = call.dim("key", 0), np.cumsum(plan)
        yield from sequences.check_key_rows(call, "key", rows, ends)
        if self.mask_type:
            yield from _check_mask(call, plan)
        yield from check_dense_keys(call, ("key", "value"), rows, ends - plan, ends)

    def compute(self, call: Call, plan: Any, spoiled: Collection[int]) -> dict[str, Write]:
        counts = plan.queries if self._paged else plan
        if not counts.any():
            return {}
        steps = (prefix_encoder.steps if self._paged else self._packed)(call, plan, spoiled)
        parts = [attend_dense(q_rope=None, k_rope=None, scale=self.qk_scale, **x) for x in steps]
        out, lse = map(np.concatenate, zip(*parts, strict=True)) if parts[1:] else parts[0]
        out = filled(out, lse == -np.inf, np.nan)  # A softmax over no key divides 0 by 0.
        return {"output": sequences.written_rows(call, out, counts, counts > 0, spoiled)}

    def _packed(self, call: Call, plan: np.ndarray, spoiled: Collection[int]) -> list[Any]:
        owner = np.repeat(np.arange(len(plan)), plan)
        first, bias = (np.cumsum(plan) - plan)[owner], None
        if self.mask_type:
            height, width = call["mask"].shape[-2:]
            mask = call.data("mask", (call["mask"].numel // width, width))
            bias = mask_bias(
                mask, ranks_within(plan) + owner * height * (len(mask) > height), first
            )
        query, key, value = map(call.data, ("query", "key", "value"))
        stop = first + plan[owner] * ~np.isin(owner, list(spoiled))
        return [{"q": query, "k": key, "v": value, "start": first, "stop": stop, "bias": bias}]

    def cost(self, call: Call, plan: Any) -> Cost:
        widths = call.dim("key", -1) + call.dim("value", -1)
        if self._paged:
            rows = (
                int(plan.keys.sum()) * call.dim("key", 2) + int(plan.queries.sum()) * self.head_num
            )
            pairs, moved = plan.pairs, rows * widths * call["query"].dtype.atb_size
        else:
            pairs = sum(length * length for length in plan.clip(0).tolist())
            moved = super().cost(call, plan).bytes
        return Cost(2 * self.head_num * widths * pairs, moved)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """The mask is causal."""
        key_heads = self.kv_head_num or self.head_num
        if self._paged:
            return prefix_encoder.draw(rng, dtype, size, (self.head_num, key_heads), self.qk_scale)
        lengths = lengths_array(size.lengths, "lengths")
        width, value_width = size.width, size.value_width
        tokens, longest = int(lengths.sum()), int(lengths.max())
        if min(longest, width, value_width) < 1 or longest > _LONGEST_SAMPLE:
            raise ValueError(
                f"Widths must be positive, and the longest length 1 to {_LONGEST_SAMPLE}."
            )
        spread = sequences.query_spread(self.qk_scale, width)
        arrays = {
            "query": normal(rng, (tokens, self.head_num, width), dtype, spread),
            "key": normal(rng, (tokens, key_heads, width), dtype),
            "value": normal(rng, (tokens, key_heads, value_width), dtype),
            "mask": sequences.causal_mask(longest, dtype),
            "seqLen": lengths,
        }
        return {name: arrays[name] for name in self.inputs}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [(oracle.prefixed if self._paged else oracle.masked_self)(inputs, self.qk_scale)]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return Tolerance.of_attention(descs["query"].dtype)


def _check_mask(call: Call, lengths: np.ndarray) -> Iterator[Hazard]:
    shape = list(call["mask"].shape)
    if (long := np.flatnonzero(lengths > min(shape[-2:]))).size:
        problem = f"is {shape}, but sequence {long[0]} has length {lengths[long[0]]}"
        yield MASK_OVERREAD.found(call, f"{call.label('mask')}: {problem}{more(long.size)}", long)
    yield from check_convention(call, "mask")
