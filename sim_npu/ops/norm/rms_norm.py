"""ACL's norms by the root mean square."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from sim_npu.gate import Call, Sizes
from sim_npu.kernels import norm as kernels
from sim_npu.ops.define import FLOATS, Require, Rowwise, T, Tensors, TorchCall, Work, register
from sim_npu.ops.define.params import Bool, Float, Int, param
from sim_npu.ops.define.protocol import Tolerance
from sim_npu.ops.define.samples import GAINS
from sim_npu.ops.define.torch_call import TORCH_INT8, dropping
from sim_npu.ops.define.values import Divisor
from sim_npu.reference import norm as reference
from sim_npu.tensor import TensorDesc

_EPSILON = Require("epsilon", "epsilon >= 0", "Pass a small positive number.")


def _gamma(x: str, **changes: Any) -> T:
    fix = "Its shape says which axes are normalised."
    rules: dict[str, Any] = {"dtype_rule": "gamma-dtype", "shape_rule": "gamma-shape", "fix": fix}
    return replace(T("*width", (x, "float"), fill=GAINS, **rules), **changes)


@register
class AclRmsNorm(Rowwise):
    """Divides x by its root mean square over the axes that gamma has, and multiplies by gamma.

    This is the ACL operator RmsNorm. rstd is the float32 reciprocal of that root, with the
    normalised axes kept as ones.
    """

    epsilon: float = param(1e-6, Float(), "Added to the mean square.")

    inputs = {"x": T("... *width", FLOATS, fill=3, shape_rule="gamma-shape"), "gamma": _gamma("x")}
    outputs = {"y": T("... *width"), "rstd": T("... *ones", "float", made_from=("x",))}
    kernel: ClassVar[Any] = kernels.rms_norm
    oracle: ClassVar[Any] = reference.rms_norm
    sizes = {"rows": 5, "width": 512}
    work = Work(vector="4 * rows * prod(width)")
    torch = TorchCall(
        "npu::npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
        names={"input": "x"},
        gradient=("input", "gamma"),
    )

    def known_axes(self, shapes: Mapping[str, tuple[int, ...]]) -> Sizes:
        x, count = next(iter(shapes.values())), len(shapes["gamma"])
        return {"width": x[-count:], "ones": (1,) * count}


@register
class AddRmsNorm(AclRmsNorm):
    """Adds a residual and normalises the sum as AclRmsNorm does. The sum is returned too.

    The norm sees the sum before it is rounded.
    """

    inputs = {
        "x1": T("... *width", FLOATS, fill=3, shape_rule="gamma-shape"),
        "x2": T("... *width", fill=3, shape_rule="residual-shape", fix="Nothing is broadcast."),
        "gamma": _gamma("x1", dtype="x1"),
    }
    outputs = {
        "y": T("... *width"),
        "rstd": T("... *ones", "float", made_from=("x1", "x2")),
        "x": T("... *width", made_from=("x1", "x2")),
    }
    kernel, oracle = kernels.add_rms_norm, reference.add_rms_norm
    work = Work(vector="5 * rows * prod(width)")
    torch = TorchCall(
        "npu::npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) "
        "-> (Tensor, Tensor, Tensor)",
    )


@register
class GemmaRmsNorm(AclRmsNorm):
    """AclRmsNorm with the gains `1 + gamma`, which are formed in float32."""

    kernel, oracle = kernels.gemma_rms_norm, reference.gemma_rms_norm
    torch = TorchCall(
        "npu::npu_gemma_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) "
        "-> (Tensor, Tensor)",
        "_C_ascend::npu_gemma_rms_norm(Tensor x, Tensor gamma, float epsilon=1e-06) "
        "-> (Tensor, Tensor)",
        names={"input": "x"},
    )


@register
class RmsNormCast(Rowwise):
    """vLLM-Ascend's norm over the last axis, which gives the rounded result again in float32.

    In float16 it also rounds before it multiplies by gamma.
    """

    epsilon: float = param(1e-6, Float(), "Added to the mean square.")

    inputs = {"x": T("... width", fill=3), "gamma": T("width", fill=GAINS)}
    outputs = {"y": T("... width", roundings=2), "yFp32": T("... width", "float")}
    rules = [
        _EPSILON,
        Require("width", "width <= 16320", "Use npu_rms_norm, and widen its result."),
    ]
    kernel, oracle = kernels.rms_norm_cast, reference.rms_norm_cast
    sizes, work = AclRmsNorm.sizes, Work(vector="4 * rows * width")
    torch = TorchCall(
        "_C_ascend::npu_rms_norm_cast(Tensor x, Tensor gamma, float epsilon=1e-6) "
        "-> (Tensor y, Tensor y_fp32)"
    )

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return super().tolerance(descs, "y")


@register
class AddRmsNormBias(AddRmsNorm):
    """vLLM-Ascend's AddRmsNorm, which adds `beta` too.

    It rounds the normalised sum before it multiplies by gamma. In float16 it also rounds the sum
    before the norm, and the product before beta.
    """

    inputs = AddRmsNorm.inputs | {"beta": _gamma("x1", dtype="x1", optional=True, fill=0.2)}
    outputs = AddRmsNorm.outputs | {
        "y": T("... *width", roundings=2),
        "rstd": T("... *ones", "float", made_from=("x1", "x2"), tolerance=Tolerance(2**-11)),
    }
    rules = [_EPSILON]
    kernel: ClassVar[Any] = kernels.add_rms_norm_bias
    oracle: ClassVar[Any] = reference.add_rms_norm_bias
    torch = TorchCall(
        "_C_ascend::npu_add_rms_norm_bias(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta=None, "
        "float epsilon=1e-06) -> (Tensor, Tensor, Tensor)"
    )


@register
class AddRmsNormQuant(AddRmsNorm):
    """AddRmsNorm plus `beta`, quantised to int8 with one or two pairs of scales and zero points.

    Without `scales2`, `y2` is unwritten.
    """

    axis: int = param(-1, Int(), "Must be -1.")
    div_mode: bool = param(True, Bool(), "Whether to divide by the scales, or to multiply.")

    modes = {"divide": {}, "multiply": {"div_mode": False}}
    outputs = {
        "y1": T("... *width", "int8"),
        "y2": T("... *width", "int8"),
        "x": AddRmsNorm.outputs["x"],
    }
    rules = [
        Require("axis", "axis == -1", "Leave it out."),
        Require(
            "scale-dtype",
            "scales1.dtype == (FLOAT if x1.dtype == FLOAT16 else BF16)",
            "Pass float32 scales with float16, and bf16 scales with bf16.",
        ),
        *(
            Require(
                f"zero-point-dtype{n}",
                f"not zeroPoints{n} or (zeroPoints{n}.dtype == BF16) == (x1.dtype == BF16)",
                "Pass int32 zero points with float16, and bf16 ones with bf16.",
            )
            for n in (1, 2)
        ),
    ]
    kernel: ClassVar[Any] = kernels.add_rms_norm_quant
    oracle: ClassVar[Any] = reference.add_rms_norm_quant
    work = Work(vector="8 * rows * prod(width)")
    torch = TorchCall(
        "npu::npu_add_rms_norm_quant(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1, "
        "Tensor? zero_points1, Tensor? beta=None, Tensor? scales2=None, Tensor? zero_points2=None, "
        "*, int axis=-1, float epsilon=1e-06, bool div_mode=True, int? dst_type=None) "
        "-> (Tensor, Tensor, Tensor)",
        adapt=dropping(dst_type=TORCH_INT8),
    )

    @property
    def inputs(self) -> Tensors:  # type: ignore[override]
        kind: dict[str, Any] = {"values": Divisor()} if self.div_mode else {"fill": (20, 40)}
        zeros = T("*width", ("int32", "bf16"), optional=True, fill=(-5, 5))
        return {
            "x1": replace(AddRmsNorm.inputs["x1"], dtype=None),
            "x2": AddRmsNorm.inputs["x2"],
            "gamma": AddRmsNorm.inputs["gamma"],
            "scales1": T("*width", ("float", "bf16"), **kind),
            "zeroPoints1": zeros,
            "beta": T("*width", optional=True, fill=0.2),
            "scales2": T("*width", "scales1", optional=True, **kind),
            "zeroPoints2": zeros,
        }

    def unwritten(self, call: Call) -> Collection[str]:
        return () if "scales2" in call else ("y2",)
