"""Products in which a group list gives consecutive rows to each expert."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np

from sim_npu.gate import Call, Signature, Sizes
from sim_npu.kernels import Bits
from sim_npu.kernels import experts as kernels
from sim_npu.ops.define import Declared, Groups, Require, Rules, Shapes, T, Tensors, Work, register
from sim_npu.ops.define.params import Bool, Dtype, Float, Int, param
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Arrays, Taint, Writes
from sim_npu.ops.define.rows import (
    as_operand,
    leading,
    map_rows,
    padded,
    resized,
    row_taint,
    written,
)
from sim_npu.ops.define.samples import GAINS, draw
from sim_npu.ops.define.slots import FLOATS, HALVES
from sim_npu.ops.define.unmodelled import later
from sim_npu.ops.matmul import products
from sim_npu.ops.moe.expert_weights import (
    EQUAL_RUNS,
    EXPERTS,
    GROUP_RULES,
    LIST_TYPE,
    ExpertWeights,
)
from sim_npu.ops.quant.int4 import (
    ANY_WORD,
    PACKED_DOC,
    WHOLE_WORDS,
    matrix_axes,
    unpacked_axes,
    without_int4,
)
from sim_npu.ops.quant.packed import Scales, pack, packed_offset, packed_scale
from sim_npu.reference import moe as reference
from sim_npu.tensor import DType
from sim_npu.tensor.buffer import Data, bucket

_INT4_RULES = (
    WHOLE_WORDS,
    EQUAL_RUNS,
    Require(
        "antiquant-offset",
        "not (antiquantScale and antiquantOffset) or antiquantOffset.shape == antiquantScale.shape",
        "Give each scale an offset.",
    ),
)


def _antiquant(call: Call, plan: Sizes) -> Callable[[int], kernels.Antiquant]:
    experts, *runs, columns = call["antiquantScale"].shape
    shape = experts, math.prod(runs), columns
    scale, offset = (products.matrices(call, f"antiquant{x}", *shape) for x in ("Scale", "Offset"))
    return lambda expert: kernels.Antiquant(scale(expert), offset(expert), plan["k"] // shape[1])


def _untiled(tiles: Data, expert: int) -> Data:
    """A matrix in NZ layout, or this expert's among a stack of them, row by row."""
    tiles = tiles[expert] if tiles.ndim == 5 else tiles
    return tiles.transpose(1, 2, 0, 3).reshape(tiles.shape[1] * tiles.shape[2], -1)


_untiled_on_card = jax.jit(_untiled)


@register
class GroupedMatmul(ExpertWeights):
    """Multiplies each expert's rows of x by its weight. Rows beyond the list's total are unwritten.

    Floats give `x @ w + bias`, and int8 gives `(x @ w + bias) * scale * perTokenScale`, exactly if
    the output is int32. An int8 or int4 weight beside half-precision x stands for
    `(w + antiquantOffset) * antiquantScale`, rounded as in WeightQuantBatchMatmul. With int4, those
    two may have a row for each equal run of k. Without a group list there is one expert.
    """

    group_list_type: int = param(0, Int(), "0 for running totals, 1 for counts.")
    output_dtype: DType = param(DType.UNDEFINED, Dtype(), "By default, that of x.")
    transpose_weight: bool = param(False, Bool(), "Whether each matrix is stored as [n, k].")
    int4: bool = param(False, Bool(), PACKED_DOC)

    modes = {
        "float": {},
        "listed": {"weight_count": 3, "group_list_type": 1, "transpose_weight": True},
        "int8": {"output_dtype": "bf16", "group_list_type": 1},
        "int8-exact": {"output_dtype": "int32"},
        "int8-packed": {"output_dtype": "int8"},
        "int4": {"int4": True},
    }
    sizes = {"rows": 21, "experts": 3, "k": 64, "n": 48, "weights": "float", "runs": 2}

    @property
    def inputs(self) -> Tensors:
        table = functools.partial(T, "experts n", optional=True)
        matrix = [matrix_axes(int4=self.int4, transposed=self.transpose_weight)]
        if self.int4:
            x, weights = T("rows k"), self._weight_inputs(matrix, "int32", ANY_WORD)
            steps = T("experts runs n | experts n", optional=True, fill=(0.02, 0.04))
        else:
            x, weights = T("rows k", (*FLOATS, "int8")), self._weight_inputs(matrix, ("x", "int8"))
            steps = table(fill=(0.001, 0.002))
        groups = Groups(totals=not self.group_list_type)
        return {
            "x": x,
            **weights,
            "bias": table(("float", "float16", "int32")),
            "scale": table(("bf16", "float", "int64"), values=Scales()),
            "antiquantScale": steps,
            "antiquantOffset": replace(steps, fill=5),
            "perTokenScale": T("rows", "float", optional=True, fill=GAINS),
            "groupList": T("groups", "int64", optional=True, values=groups),
        }

    @property
    def outputs(self) -> Tensors:
        dtype = self.output_dtype
        return {"y": T("rows n", "x" if dtype is DType.UNDEFINED else dtype)}

    @property
    def rules(self) -> Rules:
        weight, out = self._weights[0], "(x.dtype if output_dtype == UNDEFINED else output_dtype)"
        scales = "((BF16, BF16), (FLOAT16, FLOAT), (INT8, INT64), (INT32, None))"
        antiquant, inner = f"x.dtype != {weight}.dtype", "k" if self.transpose_weight else "n"
        return [
            *super().rules,
            *later(self.prefix, self, group_list_type=(2,)),
            LIST_TYPE,
            Require(
                "bias-dtype",
                "not bias or bias.dtype == {FLOAT16: FLOAT16, INT8: INT32, BF16: FLOAT, "
                "FLOAT: FLOAT}[x.dtype]",
                "Cast it: bf16 takes a float32 bias, and int8 an int32 one.",
            ),
            Require(
                "float-output",
                f"x.dtype == INT8 or ({out} == x.dtype and not (scale or perTokenScale))",
                "Only int8 products take scales or another output dtype.",
            ),
            Require(
                "scale-dtype",
                f"x.dtype != INT8 or ({out}, scale and scale.dtype) in {scales}",
                "A bf16 output takes a bf16 scale, float16 a float32 one, int8 a packed one and "
                "int32 none.",
            ),
            Require(
                "per-token-scale",
                "not perTokenScale or output_dtype in (FLOAT16, BF16)",
                "Ask for a half-precision output.",
            ),
            Require(
                "antiquant",
                f"(antiquantScale and antiquantOffset and x.dtype != FLOAT) if {antiquant} "
                "else not (antiquantScale or antiquantOffset)",
                "Pass both for an integer weight beside half-precision x, and neither otherwise.",
            ),
            *(_INT4_RULES if self.int4 else ()),
            *GROUP_RULES,
            Require("extents", f"max(k, {inner}) <= 65535", "Split the product."),
        ]

    def signature(self) -> Signature:
        return without_int4(super().signature(), self.prefix, "x")

    def known_axes(self, shapes: Shapes) -> Sizes:
        columns = unpacked_axes(shapes[self._weights[0]], transposed=self.transpose_weight)
        return super().known_axes(shapes) | (columns if self.int4 else {})

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        if not len(owner := self._owners(call)):
            return {}
        x, dtype = call.data("x"), call["y"].dtype.numpy
        slots = {"bias": "bias", "row_scale": "perTokenScale"}
        extras = {key: call.data(slot) for key, slot in slots.items() if slot in call}
        if call["scale"].dtype is DType.INT64:
            extras |= {"scale": packed_scale(call, "scale"), "offset": packed_offset(call, "scale")}
        elif "scale" in call:
            extras["scale"] = call.data("scale")
        y = products.multiply(
            x,
            owner,
            self._matrices(call),
            np.int32 if x.dtype == np.int8 else np.float32 if extras else dtype,
            transposed=self.transpose_weight,
            antiquant=_antiquant(call, plan) if "antiquantScale" in call else None,
        )
        y = products.rescale(y, owner, dtype, **extras) if extras else y
        rows = x.shape[:1]
        return {"y": leading(y, row_taint(call, rows, x=rows, perTokenScale=rows))}

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        """An output dtype makes x int8, and `weights` may be int8 beside half-precision x."""
        size.groups = size.experts = self.weight_count or size.experts
        arrays, out = dict(super().draw(rng, dtype, size)), self.output_dtype
        exact = out is not DType.UNDEFINED
        wanted = {"x", *self._weights, "bias", "groupList"}
        if self.int4:
            wanted |= {"antiquantScale", "antiquantOffset"}
        elif exact or size.weights == "int8":
            names = ["x"] * exact + self._weights
            arrays |= {name: draw(rng, arrays[name].shape, np.int8) for name in names}
            wanted |= set() if exact else {"antiquantScale", "antiquantOffset"}
        if exact:
            scale = arrays["scale"].astype(np.float32)
            arrays["bias"] = draw(rng, scale.shape, np.int32, (-9000, 9000))
            stored = {DType.INT8: pack(30 * scale), DType.BF16: scale.astype(DType.BF16.numpy)}
            arrays["scale"] = stored.get(out, scale)
            wanted |= {"scale"} if out is not DType.INT32 else set()
            wanted |= {"perTokenScale"} if out in HALVES else set()
        return {name: array for name, array in arrays.items() if name in wanted}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        given, totals = {**inputs, "weight": self._stacked(inputs)}, not self.group_list_type
        return [reference.grouped_matmul(given, totals=totals, transposed=self.transpose_weight)]


@register
class GroupedMatmulSplitK(Declared):
    """Gives `xᵀ @ weight` over each group's rows of both, which is the gradient of its weight.

    This is the device's GroupedMatmul with a group type of 2, which is given x transposed. An empty
    group gives zeros, and rows beyond the list's total are not read.
    """

    group_list_type: int = param(0, Int(), "0 for running totals, 1 for counts.")

    modes = {"totals": {}, "counts": {"group_list_type": 1}}
    outputs = {"y": T("experts k n")}
    oracle = reference.grouped_matmul_split_k
    sizes = {"rows": 21, "experts": 3, "k": 64, "n": 48}
    work = Work(kind="grouped_matmul", cube="2 * rows * k * n")

    @property
    def inputs(self) -> Tensors:
        fix = "Pass npu_grouped_matmul [k, rows] as x and [rows, n] as weight."
        return {
            "x": T("rows k", FLOATS, fix=fix),
            "weight": T("rows n", fill="rows**-0.5"),
            "groupList": T("experts", "int64", values=Groups(totals=not self.group_list_type)),
        }

    @property
    def rules(self) -> Rules:
        return [
            *later(self.prefix, self, group_list_type=(2,)),
            LIST_TYPE,
            EXPERTS,
            Require("extents", "max(k, n) <= 65535", "Split the product."),
        ]

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        owner = Groups(totals=not self.group_list_type).owners(call, "groupList")
        bounds = np.searchsorted(owner, np.arange(plan["experts"] + 1)).astype(np.int32)
        factors, size = [call.data("x"), call.data("weight")], bucket(plan["rows"], 16, 2)
        if call.on_card:
            operands = [*map(as_operand, resized(factors, size))]
        else:
            operands = [padded(np.asarray(each), size) for each in factors]
        y = kernels.products_by_group(*operands, bounds[:-1], bounds[1:])
        if not (found := taint(call, "x", "weight")):
            return {"y": y}
        reached = np.isin(np.arange(plan["experts"]), owner[found.rows[: len(owner)]])
        return {"y": written(y.array.view(y.dtype), Taint(reached, found.origin))}


@register
class GroupedMatmulSwigluQuant(ExpertWeights):
    """An int8 GroupedMatmul, SwiGLU of the result's halves, and DynamicQuant of that.

    `groupList` holds running totals, and rows beyond the last are unwritten. A weight is given by
    its values, or as the device stores it, in NZ tiles.
    """

    swiglu_limit: float = param(0.0, Float(), "If positive, it clamps both halves.")

    modes = {"default": {}, "clamped": {"swiglu_limit": 0.5, "weight_count": 3}}
    outputs = {"y": T("rows half", "int8"), "yScale": T("rows", "float")}
    sizes = {"rows": 21, "experts": 3, "groups": 3, "k": 64, "half": 32}

    @property
    def inputs(self) -> Tensors:
        fix = "In NZ layout a matrix is [2 * half / 32, k / 16, 16, 32]."
        return {
            "x": T("rows k", "int8"),
            **self._weight_inputs(["k 2*half", "half/16 k/16 16 32"], "int8", fix=fix),
            "weightScale": T("experts 2*half", FLOATS[::-1], values=Scales()),
            "xScale": T("rows", "float", fill=GAINS),
            "groupList": T("groups", "int64", values=Groups(totals=True)),
        }

    @property
    def rules(self) -> Rules:
        return [
            *super().rules,
            Require("limit", "swiglu_limit >= 0", "Pass 0 for no limit."),
            Require("group-count", "groups <= experts", "Give each expert one total."),
            Require("extents", "half <= 5120 and k < 65536", "Split the product."),
            Require(
                "tiles",
                f"{self._weights[0]}.rank < 4 or k % 16 == half % 16 == 0",
                "Pad the weight to whole tiles.",
            ),
        ]

    def signature(self) -> Signature:
        return without_int4(super().signature(), self.prefix, "x", self._weights[0])

    def plan(self, call: Call) -> Sizes:
        sizes = super().plan(call)
        return sizes | {"n": 2 * sizes["half"]}

    def _matrices(self, call: Call) -> products.Weights:
        if call[self._weights[0]].rank < 4:
            return super()._matrices(call)

        @functools.lru_cache(maxsize=2)
        def untiled(e: int) -> Bits:
            slot = f"weight{e}" if self.weight_count else "weight"
            if call.on_card:
                return Bits(_untiled_on_card(call.bits(slot).array, e), call[slot].dtype.numpy)
            return as_operand(_untiled(call.array(slot), e))

        return untiled

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        if not len(owner := self._owners(call)):
            return {}
        sums = products.multiply(call.data("x"), owner, self._matrices(call), np.int32)
        rows = [sums, owner, call.data("xScale")[: len(owner)]]
        results = map_rows(kernels.swiglu_quant, rows, call.bits("weightScale"), self.swiglu_limit)
        grid = (plan["rows"],)
        poison = row_taint(call, grid, x=grid, xScale=grid)
        return {name: leading(y, poison) for name, y in zip(self.outputs, results, strict=True)}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        given = {**inputs, "weight": self._stacked(inputs)}
        return reference.grouped_swiglu_quant(given, self.swiglu_limit)
