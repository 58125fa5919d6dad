"""Quantising with scales that are found at run time."""

from types import SimpleNamespace

from sim_npu.kernels import quant as kernels
from sim_npu.ops.define import Groups, Require, Rowwise, T, Tensors, TorchCall, Work, register
from sim_npu.ops.define.params import Bool, param
from sim_npu.ops.define.samples import GAINS
from sim_npu.ops.define.torch_call import TORCH_INT8, dropping
from sim_npu.reference import quant as reference


def _adapt(call: str, a: SimpleNamespace) -> dict[str, object]:
    came = {f"has_{name}": vars(a)[name] is not None for name in ("smooth_scales", "group_index")}
    return {**came, **dropping(dst_type=TORCH_INT8)(call, a)}


@register
class DynamicQuant(Rowwise):
    """Quantises each row to int8, with a float32 scale that maps its largest magnitude to 127.

    Ties round to even. A row of zeros is given the scale 0 and stays zero. Smoothing scales
    multiply x first; with running totals in `groupIndex`, each group of rows has its own.
    """

    has_smooth_scales: bool = param(False, Bool(), "Whether that input exists.")
    has_group_index: bool = param(False, Bool(), "Whether that input exists.")

    rows = "*lead rows"
    modes = {
        "default": {},
        "smoothed": {"has_smooth_scales": True},
        "grouped": {"has_smooth_scales": True, "has_group_index": True},
    }
    rules = [Require("groups", "has_smooth_scales or not has_group_index", "Pass the scales too.")]
    outputs = {"y": T("*lead rows width", "int8"), "scale": T("*lead rows", "float")}
    kernel, oracle = kernels.dynamic_quant, reference.smoothed_quant
    sizes = {"rows": 5, "width": 512, "groups": 3}
    work = Work(vector="2 * prod(lead) * rows * width")
    torch = TorchCall(
        "npu::npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, "
        "Tensor? group_index=None, int? dst_type=None, str quant_mode='pertoken', "
        "float dst_type_max=0.0) -> (Tensor, Tensor)",
        names={"input": "x"},
        adapt=_adapt,
    )

    @property
    def inputs(self) -> Tensors:
        fix = "View a row as [1, width]."
        inputs = {"x": T("*lead rows width", fill=30, shape_rule="rank", fix=fix)}
        if self.has_smooth_scales:
            inputs["smoothScales"] = T("groups " * self.has_group_index + "width", fill=GAINS)
        if self.has_group_index:
            totals = Groups(totals=True, rows="prod(lead) * rows", complete=True)
            inputs["groupIndex"] = T("groups", "int32", values=totals)
        return inputs
