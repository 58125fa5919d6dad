"""Gated activations."""

from collections.abc import Mapping

from sim_npu.gate import Sizes
from sim_npu.kernels import activation as kernels
from sim_npu.ops.define import FLOATS, Int, Rowwise, T, TorchCall, Work, param, register
from sim_npu.reference import activation as reference


@register
class SwiGlu(Rowwise):
    """Splits an axis into halves `a` and `b`, and gives `silu(a) * b`."""

    dim: int = param(-1, Int(), "The axis that is split.")

    prefix = "swiglu"
    inputs = {"x": T("... 2*half *rest", FLOATS, fill=3, shape_rule="axis", fix="Split evenly.")}
    outputs = {"y": T("... half *rest")}
    kernel, oracle = kernels.swiglu, reference.swiglu
    sizes = {"rows": 6, "half": 256}
    work = Work(vector="5 * rows * half * prod(rest)")
    torch = TorchCall(
        "npu::npu_swiglu(Tensor input, int dim=-1) -> Tensor", names={"input": "x"}, gradient=True
    )

    def known_axes(self, shapes: Mapping[str, tuple[int, ...]]) -> Sizes:
        x = shapes["x"]
        return {"...": x[: self.dim] if self.dim >= -len(x) else x}
