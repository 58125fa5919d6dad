"""Products in which a group list gives consecutive rows to each expert."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from sim_npu.gate import Call, Sizes
from sim_npu.kernels import Bits
from sim_npu.kernels import experts as kernels
from sim_npu.ops.define import Declared, Groups, Require, Rules, Shapes, T, Tensors, Work, register
from sim_npu.ops.define.params import Bool, Dtype, Float, Int, param
from sim_npu.ops.define.protocol import Arrays, Cost, Writes
from sim_npu.ops.define.rows import as_operand, leading, map_rows, row_taint
from sim_npu.ops.define.samples import GAINS, draw
from sim_npu.ops.define.slots import FLOATS, HALVES
from sim_npu.ops.define.unmodelled import later
from sim_npu.ops.matmul import products
from sim_npu.ops.quant.packed import Scales, pack, unpack
from sim_npu.reference import moe as reference
from sim_npu.tensor import DType

MAX_LISTED = 128


class _Grouped(Declared):
    weight_count: int = param(0, Int(), "If not 0, each expert's matrix is an input of its own.")

    work = Work(kind="grouped_matmul")

    @property
    def _weights(self) -> list[str]:
        return [f"weight{at}" for at in range(min(self.weight_count, MAX_LISTED))] or ["weight"]

    def _weight_inputs(self, axes: Sequence[str], dtype: Any, **options: Any) -> Tensors:
        stacked = " | ".join("experts " * (not self.weight_count) + each for each in axes)
        first, *others = self._weights
        weight = T(stacked, dtype, fill="k**-0.5", shape_rule="weight", **options)
        return {first: weight, **dict.fromkeys(others, replace(weight, dtype=first))}

    @property
    def rules(self) -> Rules:
        fix = "Stack the weights into one tensor."
        return [Require("weight-count", f"0 <= weight_count <= {MAX_LISTED}", fix)]

    def known_axes(self, shapes: Shapes) -> Sizes:
        return {"experts": self.weight_count} if self.weight_count else {}

    def _owners(self, call: Call) -> np.ndarray:
        groups = self.inputs["groupList"].values
        if "groupList" not in call or not isinstance(groups, Groups):
            return np.zeros(call.dim("x", 0), np.int32)
        return groups.owners(call, "groupList")

    def _matrices(self, call: Call) -> products.Weights:
        if self.weight_count:
            return lambda e: call.bits(f"weight{e}")
        return products.matrices(call, "weight", *call["weight"].shape)

    def _oracle_inputs(self, inputs: Arrays) -> dict[str, Any]:
        listed = [inputs[name] for name in self._weights]
        return {**inputs, "weight": np.stack(listed) if self.weight_count else listed[0]}

    def cost(self, call: Call, plan: Sizes) -> Cost:
        """Which experts have rows is not known on the host, so it counts as many as could."""
        weights = sum(call[name].nbytes for name in self._weights)
        idle = weights * max(plan["experts"] - plan["rows"], 0) // plan["experts"]
        return Cost(2 * plan["rows"] * plan["k"] * plan["n"], super().cost(call, plan).bytes - idle)


@register
class GroupedMatmul(_Grouped):
    """Multiplies each expert's rows of x by its weight. Rows beyond the list's total are unwritten.

    Floats give `x @ w + bias`, and int8 gives `(x @ w + bias) * scale * perTokenScale`, exactly if
    the output is int32. An int8 weight beside half-precision x stands for
    `(w + antiquantOffset) * antiquantScale`. Without a group list there is one expert.
    """

    group_list_type: int = param(0, Int(), "0 for running totals, 1 for counts.")
    output_dtype: DType = param(DType.UNDEFINED, Dtype(), "By default, that of x.")
    transpose_weight: bool = param(False, Bool(), "Whether each matrix is stored as [n, k].")

    modes = {
        "float": {},
        "listed": {"weight_count": 3, "group_list_type": 1, "transpose_weight": True},
        "int8": {"output_dtype": "bf16", "group_list_type": 1},
        "int8-exact": {"output_dtype": "int32"},
        "int8-packed": {"output_dtype": "int8"},
    }
    sizes = {"rows": 21, "experts": 3, "k": 64, "n": 48, "weights": "float"}

    @property
    def inputs(self) -> Tensors:
        def table(*dtypes: Any, **options: Any) -> T:
            return T("experts n", dtypes, optional=True, **options)

        matrix = "n k" if self.transpose_weight else "k n"
        groups = Groups(totals=not self.group_list_type)
        return {
            "x": T("rows k", (*FLOATS, "int8")),
            **self._weight_inputs([matrix], ("x", "int8")),
            "bias": table("float", "float16", "int32"),
            "scale": table("bf16", "float", "int64", values=Scales()),
            "antiquantScale": table("x", fill=(0.001, 0.002)),
            "antiquantOffset": table("x", fill=5),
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
        antiquant = f"x.dtype != {weight}.dtype"
        return [
            *super().rules,
            *later(self.prefix, self, group_list_type=(2,)),
            Require("list-type", "group_list_type in (0, 1)", "Pass 1 for counts."),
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
                "Pass both for an int8 weight beside half-precision x, and neither otherwise.",
            ),
            Require("experts", "experts <= 1024", "Split the experts between calls."),
            Require(
                "group-count",
                "experts in (1, dim(groupList, 0))",
                "Give the group list an entry for each expert.",
            ),
            Require("extents", f"max(k, dim({weight}, -1)) <= 65535", "Split the product."),
        ]

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        if not len(owner := self._owners(call)):
            return {}
        x, dtype = call.array("x"), call["y"].dtype.numpy
        slots = {"scale": "scale", "bias": "bias", "row_scale": "perTokenScale"}
        extras = {key: call.array(slot) for key, slot in slots.items() if slot in call}
        if call["scale"].dtype is DType.INT64:
            extras["scale"], extras["offset"] = unpack(extras["scale"])

        def antiquant(expert: int) -> kernels.Antiquant:
            tables = (call.array(f"antiquant{x}") for x in ("Scale", "Offset"))
            scale, offset = (x[min(expert, len(x) - 1), None] for x in tables)
            return kernels.Antiquant(as_operand(scale), as_operand(offset), plan["k"])

        y = products.multiply(
            x,
            owner,
            self._matrices(call),
            np.int32 if x.dtype == np.int8 else np.float32 if extras else dtype,
            transposed=self.transpose_weight,
            antiquant=antiquant if "antiquantScale" in call else None,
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
        if exact or size.weights == "int8":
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
        given = self._oracle_inputs(inputs)
        if self.transpose_weight:
            given["weight"] = given["weight"].swapaxes(1, 2)
        return [reference.grouped_matmul(given, totals=not self.group_list_type)]


@register
class GroupedMatmulSwigluQuant(_Grouped):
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

    def plan(self, call: Call) -> Sizes:
        sizes = super().plan(call)
        return sizes | {"n": 2 * sizes["half"]}

    def _matrices(self, call: Call) -> products.Weights:
        if call[self._weights[0]].rank < 4:
            return super()._matrices(call)

        @functools.lru_cache(maxsize=2)
        def untiled(e: int) -> Bits:
            tiles = call.array(f"weight{e}") if self.weight_count else call.array("weight")[e]
            return as_operand(tiles.transpose(1, 2, 0, 3).reshape(call.dim("x", 1), -1))

        return untiled

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        if not len(owner := self._owners(call)):
            return {}
        sums = products.multiply(call.array("x"), owner, self._matrices(call), np.int32)
        rows = [sums, owner, call.array("xScale")[: len(owner)]]
        results = map_rows(kernels.swiglu_quant, rows, call.bits("weightScale"), self.swiglu_limit)
        grid = (plan["rows"],)
        poison = row_taint(call, grid, x=grid, xScale=grid)
        return {name: leading(y, poison) for name, y in zip(self.outputs, results, strict=True)}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return reference.grouped_swiglu_quant(self._oracle_inputs(inputs), self.swiglu_limit)
