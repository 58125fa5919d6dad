"""Gated activations."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sim_npu.gate import Call, Sizes
from sim_npu.kernels import activation as kernels
from sim_npu.ops.define import FLOATS, Groups, Rowwise, Rules, T, TorchCall, Work, register
from sim_npu.ops.define.params import Bool, Float, Int, param
from sim_npu.ops.define.unmodelled import only
from sim_npu.reference import activation as reference


@register
class SwiGlu(Rowwise):
    """Splits an axis into halves `a` and `b`, and gives `silu(a) * b`."""

    dim: int = param(-1, Int(), "The axis that is split.")

    prefix = "swiglu"
    inputs = {"x": T("... 2*half *rest", FLOATS, fill=3, shape_rule="axis", fix="Split evenly.")}
    outputs = {"y": T("... half *rest")}
    kernel: ClassVar[Any] = kernels.swiglu
    oracle: ClassVar[Any] = reference.swiglu
    sizes = {"rows": 6, "half": 256}
    work = Work(vector="5 * rows * half * prod(rest)")
    torch = TorchCall(
        "npu::npu_swiglu(Tensor input, int dim=-1) -> Tensor", names={"input": "x"}, gradient=True
    )

    def known_axes(self, shapes: Mapping[str, tuple[int, ...]]) -> Sizes:
        x = shapes["x"]
        return {"...": x[: self.dim] if self.dim >= -len(x) else x}


@register
class ClippedSwiGlu(SwiGlu):
    """Gives `a * sigmoid(alpha * a) * (b + bias)`, with `a` capped and `b` clipped at `limit`.

    `groupIndex` holds counts of rows, and the rows beyond their total are unwritten.
    """

    alpha: float = param(1.702, Float(), "Steepens the sigmoid.")
    limit: float = param(7.0, Float(), "The largest `a`, and the largest magnitude of `b`.")
    bias: float = param(1.0, Float(), "Added to `b`.")
    interleaved: bool = param(True, Bool(), "Whether `a` and `b` are the even and odd places.")

    prefix = "clipped-swiglu"
    modes = {"interleaved": {}, "halves": {"interleaved": False, "alpha": 1.0, "limit": 2.0}}
    inputs = SwiGlu.inputs | {
        "groupIndex": T("groups", "int64", optional=True, values=Groups(totals=False))
    }
    kernel, oracle = kernels.clipped_swiglu, reference.clipped_swiglu
    sizes = {**SwiGlu.sizes, "groups": 3}
    work = Work(vector="9 * rows * half * prod(rest)")
    torch = TorchCall(
        "npu::npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, "
        "float alpha=1.702, float limit=7.0, float bias=1.0, bool interleaved=True) -> Tensor"
    )

    @property
    def rules(self) -> Rules:
        def inner_axis(call: Call) -> str | None:
            return f"dim={self.dim}" if self.axes(call)["rest"] and "groupIndex" in call else None

        text = "along the last axis, if it has groups"
        return [only(f"{self.prefix}.modelled-axis", text, inner_axis)]
