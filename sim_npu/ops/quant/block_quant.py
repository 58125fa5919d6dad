"""Quantising with a scale for each run of channels, as sparse attention's int8 cache needs."""

from sim_npu.kernels.attention import sparse as kernels
from sim_npu.ops.define import Rowwise, T, TorchCall, Work, register
from sim_npu.reference.attention import sparse as reference


@register
class DynamicBlockQuant(Rowwise):
    """DynamicQuant for each 128 channels of a row, of which the last run may be shorter.

    Other blocks, other dtypes and a least scale are not modelled.
    """

    rows = "*lead rows"
    inputs = {"x": T("*lead rows width", fill=30, shape_rule="rank", fix="View it as [1, width].")}
    outputs = {
        "y": T("*lead rows width", "int8"),
        "scale": T("*lead rows (width+127)/128", "float"),
    }
    kernel, oracle = kernels.quantise_tiles, reference.quantised_tiles
    sizes = {"rows": 5, "width": 320}
    work = Work(vector="2 * prod(lead) * rows * width")
    torch = TorchCall(
        "npu::npu_dynamic_block_quant(Tensor x, *, float min_scale=0.0, str round_mode='rint', "
        "int dst_type=1, int row_block_size=1, int col_block_size=128) -> (Tensor, Tensor)"
    )
