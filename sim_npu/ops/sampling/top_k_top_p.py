"""The filter that sampling applies to logits."""

from sim_npu.kernels import sampling as kernels
from sim_npu.ops.define import FLOATS, Require, Rowwise, T, Tolerance, TorchCall, Work, register
from sim_npu.ops.define.values import Within
from sim_npu.reference import sampling as reference


@register
class TopKTopP(Rowwise):
    """Sets the logits that top-k and then top-p reject to minus infinity.

    Ties with the k-th largest survive top-k, and the largest logit always survives top-p.
    """

    prefix, rows = "top-k-top-p", "rows"
    inputs = {
        "logits": T("rows width", FLOATS, fill=3),
        "p": T("rows", optional=True, values=Within(0, 1), fill=(0.3, 0.95)),
        "k": T("rows", "int32", optional=True, values=Within(1, "width")),
    }
    outputs = {"out": T("rows width", tolerance=Tolerance(0.0))}
    rules = [Require("filter", "p or k", "Give p, k or both.")]
    kernel, oracle = kernels.top_k_top_p, reference.top_k_top_p
    sizes = {"rows": 4, "width": 512}
    work = Work(vector="5 * rows * width")
    torch = TorchCall(
        "npu::npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor",
        "_C_ascend::npu_apply_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor",
    )
