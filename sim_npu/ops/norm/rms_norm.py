"""ACL's norms by the root mean square."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sim_npu.gate.axes import Sizes
from sim_npu.kernels import norm as kernels
from sim_npu.ops.define import FLOATS, Float, Rowwise, T, TorchCall, Work, param, register
from sim_npu.ops.define.samples import GAINS
from sim_npu.reference import norm as reference


def _gamma(x: str) -> T:
    return T(
        "*width",
        (x, "float"),
        fill=GAINS,
        dtype_rule="gamma-dtype",
        shape_rule="gamma-shape",
        fix="Its shape says which axes are normalised.",
    )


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
        "npu::npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
        names={"self": "x"},
        gradient=True,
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
        "gamma": _gamma("x1"),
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
        "-> (Tensor, Tensor, Tensor)"
    )
