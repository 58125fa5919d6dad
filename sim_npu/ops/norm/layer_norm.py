"""The norm of an indexer's keys."""

from sim_npu.kernels import norm as kernels
from sim_npu.ops.define import FLOATS, Float, Rowwise, T, Work, param, register
from sim_npu.ops.define.samples import GAINS
from sim_npu.reference import norm as reference


@register
class AclLayerNorm(Rowwise):
    """Gives the last axis a mean of 0 and a variance of 1, multiplies by gamma and adds beta."""

    epsilon: float = param(1e-5, Float(), "Added to the variance.")

    inputs = {"x": T("... width", FLOATS), "gamma": T("width", fill=GAINS), "beta": T("width")}
    outputs = {"y": T("... width")}
    kernel, oracle = kernels.layer_norm, reference.layer_norm
    sizes = {"rows": 5, "width": 128}
    work = Work(vector="7 * rows * width")
