"""Quantising with scales that are found at run time."""

from sim_npu.kernels import quant as kernels
from sim_npu.ops.define import Rowwise, T, TorchCall, Work, register
from sim_npu.reference import quant as reference


@register
class DynamicQuant(Rowwise):
    """Quantises each row to int8, with a float32 scale that maps its largest magnitude to 127.

    Ties round to even. A row of zeros is given the scale 0 and stays zero.
    """

    rows = "*lead rows"
    inputs = {
        "x": T("*lead rows width", fill=30, shape_rule="rank", fix="View a row as [1, width].")
    }
    outputs = {"y": T("*lead rows width", "int8"), "scale": T("*lead rows", "float")}
    kernel, oracle = kernels.per_row_int8, reference.dynamic_quant
    sizes = {"rows": 5, "width": 512}
    work = Work(vector="2 * prod(lead) * rows * width")
    torch = TorchCall(
        "npu::npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, "
        "Tensor? group_index=None, int? dst_type=None, str quant_mode='pertoken', "
        "float dst_type_max=0.0) -> (Tensor, Tensor)",
        names={"input": "x"},
        accepts={"dst_type": 1},  # What torch.int8 becomes.
    )
