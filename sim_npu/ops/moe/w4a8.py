"""Grouped products of int8 rows and int4 weights.

The device multiplies the two base-16 digits of x separately, and makes the lower one signed by
taking 8 from it. So it computes with `x - 8`, and the caller's bias must put the 8 back.
"""

from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.kernels import experts as kernels
from sim_npu.ops.define import Groups, Require, Rules, Shapes, T, Tensors, register
from sim_npu.ops.define.params import Bool, Dtype, Float, Int, param
from sim_npu.ops.define.protocol import Arrays, Taint, Tolerance, Writes
from sim_npu.ops.define.rows import leading, map_rows, row_taint, written
from sim_npu.ops.define.samples import GAINS
from sim_npu.ops.define.unmodelled import later
from sim_npu.ops.matmul import card, products
from sim_npu.ops.moe.expert_weights import (
    EQUAL_RUNS,
    GROUP_RULES,
    LIST_TYPE,
    MAX_EXPERTS,
    ExpertWeights,
)
from sim_npu.ops.quant.int4 import ANY_WORD, unpacked_axes
from sim_npu.ops.quant.packed import UNPACKED, Scales, packed_scale
from sim_npu.reference import int4 as reference
from sim_npu.tensor import DType
from sim_npu.tensor.buffer import POISON, Data
from sim_npu.verdict.callers import caller

FLAT_SCALE = Check(
    "grouped-matmul-w4a8.flat-scale",
    "error",
    "The scale of int4 weights has no axis of runs. The device takes its columns for runs, and "
    "reads beyond it.",
    "Pass scale.unsqueeze(-2).",
)


class _W4A8(ExpertWeights):
    """Its inputs are x, the weights, a scale, a bias, the scales of rows, and the group list."""

    group_list_type: int = param(0, Int(), "0 for running totals, 1 for counts.")

    sizes = {"rows": 21, "experts": 3, "k": 64, "n": 64, "runs": 2}

    @property
    def _operands(self) -> Tensors:
        fix = "Pack eight columns into each int32."
        return {"x": T("rows k", "int8"), **self._weight_inputs(["k n/8"], "int32", ANY_WORD, fix)}

    @property
    def _group_list(self) -> T:
        return T("groups", "int64", values=Groups(totals=not self.group_list_type))

    @property
    def _tables(self) -> list[str]:
        """The slots of the scale, the bias and the scales of rows."""
        return list(self.inputs)[1 + len(self._weights) :][:3]

    def known_axes(self, shapes: Shapes) -> Sizes:
        return super().known_axes(shapes) | unpacked_axes(shapes[self._weights[0]])

    def _products(self, call: Call, owner: np.ndarray) -> Data:
        """The float32 rows that have an expert, with the bias but without their own scales."""
        scale, bias = self._tables[:2]
        weights, (experts, columns) = self._matrices(call), call[bias].shape
        scales, biases = packed_scale(call, scale).reshape(experts, -1, columns), call.data(bias)

        def operands(expert: int) -> tuple[object, ...]:
            return weights(expert), card.pick(scales, expert), card.pick(biases, expert)

        x = call.data("x")
        return products.by_expert(kernels.w4a8_product, x, owner, operands, columns, np.float32)

    def _taint(self, call: Call) -> Taint | None:
        rows = (call.dim("x", 0),)
        return row_taint(call, rows, **dict.fromkeys(("x", self._tables[2]), rows))

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """The bias is the one that puts the 8 back, and the results are about 1."""
        size.groups = size.experts = self.weight_count or size.experts
        arrays, (scale, bias, _) = dict(super().draw(rng, dtype, size)), self._tables
        steps = rng.uniform(*GAINS, arrays[scale].shape) / (73 * 4.6 * size.k**0.5)
        arrays[scale] = steps.astype(np.float32).view(np.int32).astype(np.int64)
        by_run = steps.reshape(size.experts, -1, 1, size.n)
        weights = reference.unpack(self._stacked(arrays))
        sums = (weights.reshape(*by_run.shape[:2], -1, size.n) * by_run).sum(axis=(1, 2))
        return arrays | {bias: (8 * sums).astype(np.float32)}

    def _expected(self, inputs: Arrays) -> np.ndarray:
        x, weights, groups = inputs["x"], self._stacked(inputs), inputs["groupList"]
        scale, bias, rows = (inputs[slot] for slot in self._tables)
        totals = not self.group_list_type
        return reference.w4a8_grouped(x, weights, scale, bias, rows, groups, totals=totals)


@register
class GroupedMatmulW4A8(_W4A8):
    """Gives `((x - 8) @ w * scale + bias) * perTokenScale` for each expert's rows, and ruins x.

    The weights are int4, with eight columns in each int32. The scale is the float32 in the low
    half of each int64, and has a row for each equal run of k. The right bias is the sum over k of
    `8 * w * scale`. The scaled products of x's two base-16 digits are rounded to float16 and summed
    over the runs in it. Rows beyond the list's total are unwritten, and all of x is undefined
    afterwards.
    """

    output_dtype: DType = param(DType.BF16, Dtype(), "bf16 or float16.")

    prefix = "grouped-matmul-w4a8"
    modes = {
        "default": {"group_list_type": 1},
        "listed": {"weight_count": 3, "output_dtype": "float16"},
    }
    checks = (UNPACKED, FLAT_SCALE, *Groups.checks)

    @property
    def inputs(self) -> Tensors:
        fix = "Sum the partial biases of a checkpoint, to leave one for each expert and column."
        return {
            **self._operands,
            "scale": T("experts runs n | experts n", "int64", values=Scales()),
            "bias": T("experts n", "float", shape_rule="bias", fix=fix),
            "perTokenScale": T("rows | rows 1", "float", fill=GAINS),
            "groupList": self._group_list,
        }

    @property
    def outputs(self) -> Tensors:
        anything = T("rows k", in_place="x", tolerance=Tolerance(128, "absolute"))
        return {"y": T("rows n", self.output_dtype), "xOut": anything}

    @property
    def rules(self) -> Rules:
        return [
            *super().rules,
            *later(self.prefix, self, group_list_type=(2,)),
            LIST_TYPE,
            Require("output-dtype", "output_dtype in (BF16, FLOAT16)", "Ask for one of those."),
            EQUAL_RUNS,
            *GROUP_RULES,
            Require("extents", "max(k, n) <= 65535", "Split the product."),
        ]

    def sanitize(self, call: Call, plan: Sizes) -> Iterator[Hazard]:
        if call["scale"].rank == 2:
            experts, columns = call["scale"].shape
            problem = f"expected {[experts, 1, columns]}, got {[experts, columns]}"
            yield FLAT_SCALE.found(call, f"{call.label('scale')}: {problem}")
        yield from super().sanitize(call, plan)

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        ruin = Taint(np.ones(plan["rows"], bool), f"{caller()}, where {self.name} overwrote its x")
        writes = {"xOut": written(np.full(call["x"].shape, POISON, np.uint8), ruin)}
        if not len(owner := self._owners(call)):
            return writes
        sums, scales = self._products(call, owner), call.data("perTokenScale").ravel()
        y = products.rescale(sums, owner, self.output_dtype.numpy, row_scale=scales)
        return writes | {"y": leading(y, self._taint(call))}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return [self._expected(inputs), np.zeros(inputs["x"].shape)]


@register
class GroupedMatmulSwigluQuantV2(_W4A8):
    """GroupedMatmulW4A8 in float32, SwiGLU of the result's halves, and DynamicQuant of that.

    `weightAssistMatrix` is the bias, and x is left as it is. Rows beyond the list's total are
    unwritten.
    """

    dequant_mode: int = param(0, Int(), "0 for a scale [experts, n], 1 for [experts, runs, n].")
    quant_mode: int = param(0, Int(), "0, for a scale for each row.")
    transpose_weight: bool = param(False, Bool(), "It must be false.")
    swiglu_limit: float = param(0.0, Float(), "If positive, it clamps both halves.")

    prefix, most_listed = "grouped-matmul-swiglu-quant-v2", MAX_EXPERTS
    modes = {
        "default": {"group_list_type": 1},
        "runs": {"dequant_mode": 1, "swiglu_limit": 0.5, "weight_count": 3},
    }
    outputs = {"y": T("rows n/2", "int8"), "yScale": T("rows", "float")}

    @property
    def inputs(self) -> Tensors:
        axes = "experts runs n" if self.dequant_mode else "experts n"
        fix = "A scale has an axis of runs exactly if dequant_mode is 1."
        return {
            **self._operands,
            "weightScale": T(axes, "int64", values=Scales(), shape_rule="scale", fix=fix),
            "weightAssistMatrix": T("experts n", "float", optional=True),
            "xScale": T("rows", "float", fill=GAINS),
            "groupList": self._group_list,
            "smoothScale": T("", "float", optional=True, fill=None),
        }

    @property
    def rules(self) -> Rules:
        return [
            *super().rules,
            LIST_TYPE,
            Require("dequant-mode", "dequant_mode in (0, 1)", "Pass 0 for a scale a column."),
            Require("quant-mode", "quant_mode == 0", "Leave it out."),
            Require("transposed", "not transpose_weight", "Store each matrix as [k, n / 8]."),
            Require("limit", "swiglu_limit >= 0", "Pass 0 for no limit."),
            Require("assist-matrix", "weightAssistMatrix", "Pass the sum over k of 8 * w * scale."),
            Require("smooth-scale", "not smoothScale", "Fold it into the weight's scale."),
            EQUAL_RUNS,
            Require("group-count", "groups <= experts", "Give each expert one entry."),
            Require("extents", "n <= 10240 and k < 20000", "Split the product."),
        ]

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        if not len(owner := self._owners(call)):
            return {}
        rows = [self._products(call, owner), owner, call.data("xScale")[: len(owner)]]
        results = map_rows(kernels.swiglu_quant, rows, None, self.swiglu_limit)
        poison = self._taint(call)
        return {name: leading(y, poison) for name, y in zip(self.outputs, results, strict=True)}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return reference.swiglu_quant(self._expected(inputs), self.swiglu_limit)
