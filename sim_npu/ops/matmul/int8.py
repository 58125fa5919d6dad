"""Products with int8 or int4 weights."""

import itertools
import math
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from sim_npu.device.tasks.task import Demand
from sim_npu.gate import Call, Signature, Sizes
from sim_npu.kernels.experts import Antiquant
from sim_npu.ops.define import Declared, Require, Rules, T, Tensors, TorchCall, Work, register
from sim_npu.ops.define.params import Bool, Dtype, Int, param
from sim_npu.ops.define.protocol import Arrays, Writes
from sim_npu.ops.define.rows import as_operand, row_taint, written
from sim_npu.ops.define.samples import GAINS
from sim_npu.ops.define.slots import HALVES
from sim_npu.ops.define.torch_call import numbered_dtype
from sim_npu.ops.define.values import Shapes
from sim_npu.ops.matmul import products
from sim_npu.ops.quant.int4 import (
    ANY_WORD,
    PACKED_DOC,
    WHOLE_WORDS,
    matrix_axes,
    unpacked_axes,
    without_int4,
)
from sim_npu.ops.quant.packed import Scales, packed_offset, packed_scale, shortened
from sim_npu.reference import matmul as reference
from sim_npu.tensor import DType
from sim_npu.tensor.buffer import Data


def _broadcast(values: Data, *shape: int) -> Data:
    return values.__array_namespace__().broadcast_to(values, shape)


@register
class QuantMatmul(Declared):
    """Gives `(x1 @ x2 + int32 bias) * scale * pertokenScale + float bias`, from exact sums.

    An int32 output ignores the scale, and an int8 one adds `offset`. For an int8 output, and for a
    float16 one without `pertokenScale`, a float32 scale is packed first and loses its low 13 bits.
    """

    output_dtype: DType = param(DType.INT8, Dtype(), "bf16, float16, int32 or int8.")

    modes = {name: {"output_dtype": name} for name in ("bf16", "float16", "int32", "int8")}
    sizes = {"rows": 5, "k": 64, "n": 48}
    work = Work(kind="matmul", cube="2 * prod(batch) * rows * k * n")
    torch = TorchCall(
        "npu::npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, "
        "Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, "
        "int? x1_dtype=None, int? x2_dtype=None, int? pertoken_scale_dtype=None, "
        "int? scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",
        adapt=lambda call, a: {"output_dtype": numbered_dtype(call, a, "output_dtype")},
    )

    @property
    def inputs(self) -> Tensors:
        out = self.output_dtype
        scales = ("float", "bf16" if out in (DType.BF16, DType.INT32) else "int64")
        biases = {DType.BF16: ("bf16", "float"), DType.FLOAT16: ("float16", "float")}.get(out, ())
        return {
            "x1": T("*left rows k", "int8"),
            "x2": T("*right k n", "int8", fix="Pass the weight as [k, n]."),
            "scale": T("n | 1", scales, values=Scales(), dtype_rule="scale-dtype"),
            "offset": T("n | 1", "float", optional=True, fill=5 if out is DType.INT8 else None),
            "pertokenScale": T(
                "rows | *left rows", "float", optional=True, fill=GAINS if out in HALVES else None
            ),
            "bias": T(
                "n | first 1 n",
                ("int32", *biases),
                optional=True,
                fill=(-99, 99),
                dtype_rule="bias-dtype",
            ),
        }

    @property
    def outputs(self) -> Tensors:
        return {"y": T("*batch rows n", self.output_dtype)}

    @property
    def rules(self) -> Rules:
        return [
            Require("output-dtype", "output_dtype in (BF16, FLOAT16, INT32, INT8)", "Choose one."),
            Require("offset", "not offset or output_dtype == INT8", "Add it afterwards."),
            Require(
                "per-token-scale",
                "not pertokenScale or (output_dtype in (BF16, FLOAT16) and scale.dtype != INT64)",
                "Ask for a half-precision output, and pass a scale that is not packed.",
            ),
            Require(
                "float-bias",
                "not bias or bias.dtype == INT32 or pertokenScale or output_dtype == BF16",
                "Pass the bias as int32, in units of the scale.",
            ),
            Require("ranks", "max(x1.rank, x2.rank) <= 6", "Merge batch axes."),
            Require("batch", "batches_fit", "Give each batch axis one extent, or 1."),
            Require("bias-batch", "batch == (first,)", "Only a result of rank 3 has such a bias."),
            Require("extents", "max(k, n) <= 65535", "Split the product."),
        ]

    def signature(self) -> Signature:
        return without_int4(super().signature(), self.prefix, "x1", "x2")

    def known_axes(self, shapes: Shapes) -> Sizes:
        left, right = (shapes[name][-3::-1] for name in ("x1", "x2"))
        pairs = list(itertools.zip_longest(left, right, fillvalue=1))[::-1]
        return {
            "batch": tuple(b if a == 1 else a for a, b in pairs),
            "batches_fit": all(a == b or 1 in (a, b) for a, b in pairs),
        }

    def _packs(self, per_token: bool) -> bool:
        return self.output_dtype in (DType.INT8, DType.FLOAT16) and not per_token

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        grid, right = (*plan["batch"], plan["rows"]), plan["right"]

        def by_row(values: Data, *rest: int) -> Data:
            return _broadcast(values, *grid, *rest).reshape(-1, *rest)

        def numbered(batch: tuple[int, ...]) -> np.ndarray:
            return by_row(np.arange(math.prod(batch), dtype=np.int32).reshape(*batch, 1))

        x = by_row(call.data("x1"), plan["k"])
        weights = products.matrices(call, "x2", math.prod(right), plan["k"], plan["n"])
        sums = products.multiply(x, numbered(right), weights, np.int32)
        extras = {name: call.data(name) for name in ("bias", "offset") if name in call}
        if call["scale"].dtype is DType.INT64:
            extras["scale"] = packed_scale(call, "scale")
            if self.output_dtype is DType.INT8 and "offset" not in call:
                extras["offset"] = packed_offset(call, "scale")
        else:
            scale = call.data("scale")
            extras["scale"] = shortened(scale) if self._packs("pertokenScale" in call) else scale
        if "pertokenScale" in call:
            extras["row_scale"] = by_row(call.data("pertokenScale"))
        y = products.rescale(sums, numbered(plan["batch"]), self.output_dtype.numpy, **extras)
        own = {"x1": call["x1"].shape[:-1], "pertokenScale": call["pertokenScale"].shape}
        return {"y": written(y, row_taint(call, grid, **own))}

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        arrays = dict(super().draw(rng, dtype, size))
        arrays["scale"] *= 30 if self.output_dtype is DType.INT8 else 1
        return arrays

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        packs = self._packs("pertokenScale" in inputs)
        return [reference.quant_matmul(inputs, self.output_dtype.numpy, packs=packs)]


def _as_stored(call: str, a: SimpleNamespace) -> dict[str, object]:
    transposed = products.is_transposed(a.weight)
    return {
        "weight": a.weight.mT if transposed else a.weight,
        "transpose_weight": transposed,
        "int4": str(a.weight.dtype) == "torch.int32",
    }


@register
class WeightQuantBatchMatmul(Declared):
    """Gives `x @ ((weight + antiquantOffset) * antiquantScale) + bias` for an integer weight.

    Both steps on the weight round to x's dtype, but an int4 weight is rounded to bf16 only once.
    """

    antiquant_group_size: int = param(
        0, Int(), "If not 0, how many rows of the weight share scales."
    )
    inner_precise: int = param(0, Int(), "0 or 1, which compute the same here.")
    int4: bool = param(False, Bool(), PACKED_DOC)
    transpose_weight: bool = param(False, Bool(), "Whether the weight is stored as [n, k].")

    prefix = "weight-quant"
    modes = {
        "channels": {},
        "groups": {"antiquant_group_size": 32},
        "int4": {"int4": True, "antiquant_group_size": 32, "transpose_weight": True},
    }
    outputs, oracle = {"y": T("rows n")}, reference.weight_quant_matmul
    sizes = {"rows": 5, "k": 80, "n": 48}
    work = Work(kind="matmul", cube="2 * rows * k * n")
    torch = TorchCall(
        "npu::npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, "
        "Tensor? antiquant_offset=None, Tensor? quant_scale=None, Tensor? quant_offset=None, "
        "Tensor? bias=None, int antiquant_group_size=0, int inner_precise=0, "
        "int? weight_dtype=None) -> Tensor",
        adapt=_as_stored,
    )

    def demand(self, call: Call, plan: Any, int8: bool) -> Demand:
        """The weights are widened, and multiplied as floats."""
        other = "w4a16" if self.int4 else "w8a16"
        return super().demand(call, plan, False)._replace(other_dtype=other)

    @property
    def inputs(self) -> Tensors:
        size = self.antiquant_group_size
        axes = f"(k+{size - 1})/{size} n" if size > 0 else "n | 1 n | 1 | 1 1"
        matrix = matrix_axes(int4=self.int4, transposed=self.transpose_weight)
        return {
            "x": T("rows k"),
            "weight": T(matrix, "int32", fill=ANY_WORD) if self.int4 else T(matrix, "int8"),
            "antiquantScale": T(axes, fill=(0.02, 0.04) if self.int4 else (0.001, 0.002)),
            "antiquantOffset": T(axes, optional=True, fill=5),
            "bias": T("n | 1 n", ("float", "float16"), optional=True),
        }

    @property
    def rules(self) -> Rules:
        size = "antiquant_group_size"
        return [
            Require("inner-precise", "inner_precise in (0, 1)", "Leave it out."),
            Require("group-size", f"0 <= {size} < k and {size} % 32 == 0", "Pass 0 for no groups."),
            Require(
                "offset",
                "not antiquantOffset or antiquantOffset.shape == antiquantScale.shape",
                "Give each scale an offset.",
            ),
            Require(
                "bias-dtype",
                "not bias or (bias.dtype == FLOAT16) == (x.dtype == FLOAT16)",
                "Cast it: bf16 takes a float32 bias.",
            ),
            WHOLE_WORDS,
            Require("extents", "max(k, n) <= 65535", "Split the product."),
        ]

    def known_axes(self, shapes: Shapes) -> Sizes:
        return (
            unpacked_axes(shapes["weight"], transposed=self.transpose_weight) if self.int4 else {}
        )

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        def table(slot: str) -> Any:
            if slot not in call:
                return None
            values = call.data(slot).reshape(-1, call.dim(slot, -1))
            return as_operand(_broadcast(values, len(values), plan["n"]))

        x, matrix = call.data("x"), call.bits("weight")
        run = self.antiquant_group_size or plan["k"]
        tables = Antiquant(table("antiquantScale"), table("antiquantOffset"), run)
        owner, sums = np.zeros(len(x), np.int32), np.float32 if "bias" in call else x.dtype
        y = products.multiply(
            x,
            owner,
            lambda _: matrix,
            sums,
            transposed=self.transpose_weight,
            antiquant=lambda _: tables,
        )
        if "bias" in call:
            y = products.rescale(y, owner, x.dtype, bias=call.data("bias"))
        return {"y": written(y, row_taint(call, x.shape[:1], x=x.shape[:1]))}
