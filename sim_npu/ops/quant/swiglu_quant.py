"""The step between an expert's two int8 products."""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import numpy as np

from sim_npu.gate import Call, Sizes
from sim_npu.kernels import moe as moe_kernels
from sim_npu.kernels import quant as kernels
from sim_npu.ops.define import Require, Rowwise, Rules, T, Tensors, TorchCall, Work, register
from sim_npu.ops.define.groups import Groups
from sim_npu.ops.define.params import Bool, Float, Int, param
from sim_npu.ops.define.protocol import Arrays
from sim_npu.ops.define.samples import GAINS, draw
from sim_npu.ops.define.slots import HALVES
from sim_npu.ops.define.torch_call import TORCH_INT8, dropping, is_fork
from sim_npu.ops.define.unmodelled import only
from sim_npu.ops.define.values import Divisor, Shapes
from sim_npu.reference import moe as moe_reference
from sim_npu.reference import quant as reference

_DEFAULTS = dropping(dst_type=TORCH_INT8, round_mode=0, activate_dim=-1)
_ARGUMENTS = (
    "npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, "
    "Tensor? activation_scale=None, Tensor? bias=None, Tensor? quant_scale=None, "
    "Tensor? quant_offset=None, Tensor? group_index=None"
)
_SITU_SCALES = "weightScale", "activationScale"
_PER_GROUP = "groups {0} | {0}"


@register
class DequantSwigluQuant(Rowwise):
    """Scales int32 sums, applies SwiGLU to their halves and quantises the result to int8.

    Half-precision x is used as it is. `groupIndex` holds counts, and rows beyond their total are
    unwritten, as is `scale` in quantMode 0. SwiGLU modes 1 and 2 clamp both halves and give
    `a * sigmoid(gluAlpha * a) * (b + gluBias)`. Mode 1 takes a from the even channels and b from
    the odd, except in vLLM-Ascend's fork, which takes halves and has no mode 2.
    """

    activate_left: bool = param(False, Bool(), "Whether the left half is the gate.")
    quant_mode: int = param(0, Int(), "0 divides by quantScale; 1 smooths and finds a scale.")
    swiglu_mode: int = param(0, Int(), "0 is plain SwiGLU.")
    clamp_limit: float = param(7.0, Float(), "In the fork, 0 means no limit.")
    glu_alpha: float = param(1.702, Float(), "Steepens the sigmoid.")
    glu_bias: float = param(1.0, Float(), "Added to the value.")
    fork: bool = param(False, Bool(), "Whether this is vLLM-Ascend's version.")

    modes = {
        "dynamic": {"activate_left": True, "quant_mode": 1},
        "static": {"swiglu_mode": 2, "clamp_limit": 2.0},
        "interleaved": {"swiglu_mode": 1, "quant_mode": 1, "clamp_limit": 2.0},
        "fork": {"swiglu_mode": 1, "quant_mode": 1, "clamp_limit": 0.0, "fork": True},
    }
    outputs = {"y": T("... half", "int8"), "scale": T("...", "float")}
    kernel, oracle = kernels.dequant_swiglu_quant, reference.dequant_swiglu_quant
    sizes = {"rows": 9, "half": 64, "groups": 3}
    work = Work(vector="12 * rows * half")
    torch = TorchCall(
        f"npu::{_ARGUMENTS}, bool activate_left=False, int quant_mode=0, int? dst_type=None, "
        "int? round_mode=None, int? activate_dim=None, int swiglu_mode=0, float clamp_limit=7.0, "
        "float glu_alpha=1.702, float glu_bias=1.0) -> (Tensor, Tensor)",
        f"_C_ascend::{_ARGUMENTS}, bool activate_left=True, int quant_mode=0, int swiglu_mode=0, "
        "float clamp_limit=0.0, float glu_alpha=1.0, float glu_bias=0.0) -> (Tensor, Tensor)",
        adapt=lambda call, a: {**_DEFAULTS(call, a), "fork": is_fork(call)},
    )

    @property
    def inputs(self) -> Tensors:
        def scale(axes: str, **options: Any) -> T:
            return T(axes, "float", optional=True, **options)

        divides = {"fill": GAINS} if self.quant_mode else {"values": Divisor()}
        return {
            "x": T("... 2*half", ("int32", *HALVES)),
            "weightScale": scale(_PER_GROUP.format("2*half"), fill=(0.001, 0.002)),
            "activationScale": scale("... | ... 1", fill=GAINS),
            "quantScale": scale(_PER_GROUP.format("half"), **divides),
            "quantOffset": scale(_PER_GROUP.format("half"), fill=None if self.quant_mode else 3),
            "groupIndex": T("groups", "int64", optional=True, values=Groups(totals=False)),
        }

    @property
    def rules(self) -> Rules:
        tiled = "groupIndex or (x.dtype == INT32 and fork and swiglu_mode == 1)"
        return [
            Require("quant-mode", "quant_mode in (0, 1)", "Pass 1 to find each row's scale."),
            Require("swiglu-mode", "0 <= swiglu_mode <= 2 - fork", "Pass 0 for plain SwiGLU."),
            Require(
                "clamp-limit",
                "not swiglu_mode or clamp_limit > 0 or (fork and clamp_limit == 0)",
                "Pass a positive limit.",
            ),
            Require("rank", "x.rank >= 2", "View a row as [1, width]."),
            Require(
                "input-scales",
                "weightScale if x.dtype == INT32 else not activationScale",
                "int32 sums need weightScale, and half-precision x takes no activationScale.",
            ),
            Require("groups", "groupIndex or groups == 1", "Pass groupIndex with several groups."),
            Require("width", f"not ({tiled}) or (half % 32 == 0 and half <= 10496)", "Pad it."),
        ]

    def known_axes(self, shapes: Shapes) -> Sizes:
        return {"interleaved": self.swiglu_mode == 1 and not self.fork}

    def unwritten(self, call: Call) -> Collection[str]:
        return () if self.quant_mode else ("scale",)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        arrays = super().draw(rng, dtype, size)
        return {**arrays, "x": draw(rng, arrays["x"].shape, np.int32, (-2000, 2000))}


@register
class DequantSituQuant(Rowwise):
    """Scales int32 sums, applies Kimi's SiTU to their halves and quantises each row to int8.

    With `limit(v, c) = c * tanh(v / c)`, that is `limit(a, beta) * sigmoid(a)` times
    `limit(b, linearBeta)`. Only the form that vLLM-Ascend's shared experts use is modelled.
    """

    beta: float = param(4.0, Float(), "The largest gate.")
    linear_beta: float = param(25.0, Float(), "The largest value, or 0 to leave `b` as it is.")

    modes = {"limited": {"beta": 2.0, "linear_beta": 3.0}, "linear": {"linear_beta": 0.0}}
    inputs = {
        "x": T("rows 2*half", ("int32", *HALVES), fill=(-2000, 2000)),
        "weightScale": T("2*half | 1 2*half", "float", optional=True, fill=(0.001, 0.002)),
        "activationScale": T("rows | rows 1", "float", optional=True, fill=GAINS),
    }
    rows, outputs = "rows", {"y": T("rows half", "int8"), "scale": T("rows", "float")}
    kernel, oracle = moe_kernels.dequant_situ_quant, moe_reference.dequant_situ_quant
    sizes, work = {"rows": 9, "half": 64}, Work(vector="16 * rows * half")
    torch = TorchCall(
        "_C_ascend::dequant_situ_quant(Tensor x, *, Tensor? weight_scale=None, "
        "Tensor? activation_scale=None, Tensor? bias=None, Tensor? quant_scale=None, "
        "Tensor? quant_offset=None, Tensor? group_index=None, float beta=4.0, "
        "float linear_beta=25.0, bool activate_left=True, str quant_mode='dynamic') "
        "-> (Tensor y, Tensor scale)"
    )

    @property
    def rules(self) -> Rules:
        def other_form(call: Call) -> str | None:
            if not (self.beta > 0 and self.linear_beta >= 0):
                return f"beta={self.beta} and linear_beta={self.linear_beta}"
            if not (call["x"].has_dtype("int32") and call["x"].rank == 2):
                return f"x as {call['x'].dtype} {list(call['x'].shape)}"
            return next((f"no {name}" for name in _SITU_SCALES if name not in call), None)

        text = "for an int32 matrix with both scales, a positive beta and no negative linear_beta"
        return [only(f"{self.prefix}.modelled-form", text, other_form), "dtype", "shapes"]

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        return super().draw(rng, np.dtype(np.int32), size)
