"""The sigmoid approximation of GELU."""

from sim_npu.kernels import activation as kernels
from sim_npu.ops.define import FLOATS, Rowwise, T, TorchCall, Work, register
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
