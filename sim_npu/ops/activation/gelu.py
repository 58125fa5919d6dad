"""GELU, its approximations, and its gated form."""

from sim_npu.kernels import activation as kernels
from sim_npu.ops.activation.swiglu import SwiGlu
from sim_npu.ops.define import FLOATS, Require, Rowwise, T, TorchCall, Work, register
from sim_npu.ops.define.params import Bool, Int, Text, param
from sim_npu.reference import activation as reference


@register
class FastGelu(Rowwise):
    """Gives `x * sigmoid(1.702 * x)`."""

    inputs, outputs = {"x": T("... width", FLOATS, fill=3)}, {"y": T("... width")}
    kernel, oracle = kernels.fast_gelu, reference.fast_gelu
    sizes = {"rows": 6, "width": 256}
    work = Work(vector="5 * rows * width")
    torch = TorchCall(
        "npu::npu_fast_gelu(Tensor input) -> Tensor",
        "npu::fast_gelu(Tensor input) -> Tensor",
        names={"input": "x"},
        gradient=True,
    )


@register
class Gelu(Rowwise):
    """Gives `x` times the normal distribution function of `x`, or its approximation by a tanh."""

    approximate: str = param("none", Text(), "none or tanh.")

    modes = {"exact": {}, "tanh": {"approximate": "tanh"}}
    inputs, outputs, sizes = FastGelu.inputs, FastGelu.outputs, FastGelu.sizes
    rules = [Require("approximate", "approximate in ('none', 'tanh')", "Pass one of those.")]
    kernel, oracle = kernels.gelu, reference.gelu
    work = Work(vector="8 * rows * width")
    torch = TorchCall(
        "npu::npu_gelu(Tensor input, *, str approximate='none') -> Tensor",
        names={"input": "x"},
        gradient=True,
    )


@register
class GeGlu(SwiGlu):
    """Splits an axis into halves `a` and `b`, and gives `a * gelu(b)` and `gelu(b)`."""

    approximate: int = param(1, Int(), "0 for the exact GELU, and 1 for that by a tanh.")
    activate_left: bool = param(False, Bool(), "Whether `a` and `b` change places.")

    prefix = "geglu"
    modes = {"tanh": {}, "exact": {"approximate": 0, "activate_left": True}}
    outputs = SwiGlu.outputs | {"gelu": T("... half *rest")}
    rules = [Require("approximate", "approximate in (0, 1)", "Pass 0 for erf, or 1 for tanh.")]
    kernel, oracle = kernels.geglu, reference.geglu
    work = Work(vector="9 * rows * half * prod(rest)")
    torch = TorchCall(
        "npu::npu_geglu(Tensor input, int dim=-1, int approximate=1, bool activate_left=False) "
        "-> (Tensor, Tensor)",
        names={"input": "x"},
        gradient=("input",),
    )
