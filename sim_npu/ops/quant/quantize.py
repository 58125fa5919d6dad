"""Quantising with scales that are given."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import jax
import ml_dtypes
import numpy as np

from sim_npu.gate import Sizes
from sim_npu.kernels import int4
from sim_npu.kernels import quant as kernels
from sim_npu.ops.define import Require, Rowwise, Rules, T, Tensors, TorchCall, Work, register
from sim_npu.ops.define.params import Bool, Dtype, Int, param
from sim_npu.ops.define.protocol import Arrays, Tolerance
from sim_npu.ops.define.slots import FLOATS
from sim_npu.ops.define.torch_call import numbered_dtype
from sim_npu.ops.define.values import Divisor, Shapes
from sim_npu.reference import quant as reference
from sim_npu.reference.int4 import pack
from sim_npu.tensor import DType

_TORCH_QUINT4X2 = 16


def _adapt(call: str, a: SimpleNamespace) -> dict[str, object]:
    return {"dtype": DType.INT4 if a.dtype == _TORCH_QUINT4X2 else numbered_dtype(call, a, "dtype")}


def _kernel(
    x: jax.Array,
    scales: jax.Array,
    zero_points: jax.Array | None,
    div_mode: bool,
    limits: tuple[int, int],
    out_dtype: DType,
) -> jax.Array:
    y = kernels.static_quant(x, scales, zero_points, div_mode, limits)
    return int4.pack(y) if out_dtype is DType.INT4 else y


@register
class Quantize(Rowwise):
    """Gives `round(x / scales + zeroPoints)`, saturated, or multiplies by the scales.

    Each vector has one element, or runs along `axis`. When it multiplies, the vectors run along
    the last axis whatever `axis` says, unless that is -2. An int4 result is int32, with eight
    values of the last axis in each.
    """

    out_dtype: DType = param(DType.INT8, Dtype(), "int8, int4 or, when dividing, uint8 or int32.")
    axis: int = param(1, Int(), "The axis of the vectors.")
    div_mode: bool = param(True, Bool(), "Whether to divide by the scales, or to multiply.")

    modes = {
        "multiply": {"div_mode": False},
        "divide": {},
        "unsigned": {"out_dtype": "uint8"},
        "int4": {"out_dtype": "int4", "div_mode": False},
    }
    kernel, oracle = _kernel, reference.quantize_along
    sizes = {"rows": 5, "channels": 256}
    work = Work(vector="3 * rows * channels * prod(rest)")
    torch = TorchCall(
        "npu::npu_quantize(Tensor input, Tensor scales, Tensor? zero_points, int dtype, "
        "int axis=1, bool div_mode=True) -> Tensor",
        names={"input": "x", "dtype": "out_dtype"},
        adapt=_adapt,
    )

    @property
    def inputs(self) -> Tensors:
        scales: dict[str, Any] = {"fill": (2, 4) if self.out_dtype is DType.INT4 else (20, 40)}
        zeros = None
        if self.div_mode:
            scales = {"dtype": ("float", "bf16"), "values": Divisor()}
            zeros = ("int32", "int8", "uint8", "bf16")
        return {
            "x": T("... channels *rest", FLOATS, shape_rule="axis", fix="Name an axis that x has."),
            "scales": T("channels", shape_rule=None, **scales),
            "zeroPoints": T("channels", zeros, optional=True, shape_rule=None, fill=(0, 9)),
        }

    @property
    def outputs(self) -> Tensors:
        if self.out_dtype is DType.INT4:
            return {"y": T("*outer width/8", "int32")}
        return {"y": T("... channels *rest", self.out_dtype, tolerance=Tolerance(1, "absolute"))}

    @property
    def rules(self) -> Rules:
        def vector(rule: str, name: str) -> Require:
            fits = f"{name}.shape in ((1,), (channels,)) or broadcasts({name}.shape, spread)"
            return Require(
                rule, f"not {name} or {fits}", "Give one value, or one for each channel."
            )

        dtypes = "out_dtype in ((INT8, INT4, UINT8, INT32) if div_mode else (INT8, INT4))"
        return [
            Require("output-dtype", dtypes, "Pass torch.qint8."),
            Require("whole-words", "out_dtype != INT4 or width % 8 == 0", "Pad the last axis."),
            vector("scales", "scales"),
            vector("zero-points", "zeroPoints"),
        ]

    def known_axes(self, shapes: Shapes) -> Sizes:
        x, limits = shapes["x"], ml_dtypes.iinfo(self.out_dtype.numpy)
        along = self.axis if self.div_mode or self.axis == -2 else -1
        return {
            "...": x[:along] if along >= -len(x) else x,
            "along": along,
            "spread": tuple(n if at in (along, along + len(x)) else 1 for at, n in enumerate(x)),
            "limits": (limits.min, limits.max),
            "outer": x[:-1],
            "width": math.prod(x[-1:]),
        }

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        (y,) = super().reference(inputs)
        return [pack(y) if self.out_dtype is DType.INT4 else y]
