"""Norms that quantise their result to int8, with a scale for each row."""

from sim_npu.kernels import norm as kernels
from sim_npu.ops.define import Require, Rowwise, T, Tensors, TorchCall, Work, register
from sim_npu.ops.define.params import Float, Ints, param
from sim_npu.ops.define.samples import GAINS
from sim_npu.ops.define.unmodelled import only
from sim_npu.reference import norm as reference

_ROWS = T("... width", fill=3)
_GAMMA, _BETA = T("width", fill=GAINS), T("width", optional=True, fill=0.2)


@register
class RmsNormDynamicQuant(Rowwise):
    """vLLM-Ascend's norm over the last axis, plus `beta`, and then DynamicQuant with smoothing.

    Nothing is rounded to half precision on the way.
    """

    epsilon: float = param(1e-6, Float(), "Added to the mean square.")

    inputs = {
        "x": _ROWS,
        "gamma": _GAMMA,
        "smoothScale": T("width", optional=True, fill=GAINS),
        "beta": _BETA,
    }
    outputs = {"y": T("... width", "int8"), "scale": T("...", "float")}
    rules = [
        Require("epsilon", "epsilon > 0", "Pass a small positive number."),
        only(
            "rms-norm-dynamic-quant.modelled-rank",
            "for x with an axis of rows",
            lambda call: len(call["x"].shape) == 1 and "a rank of 1",
        ),
    ]
    kernel, oracle = kernels.rms_norm_dynamic_quant, reference.rms_norm_dynamic_quant
    sizes = {"rows": 5, "width": 512}
    work = Work(vector="8 * rows * width")
    torch = TorchCall(
        "_C_ascend::npu_rms_norm_dynamic_quant(Tensor x, Tensor gamma, Tensor? smooth_scale=None, "
        "Tensor? beta=None, float epsilon=1e-6) -> (Tensor y_out, Tensor scale_out)"
    )


@register
class AddRmsNormDynamicQuant(Rowwise):
    """RmsNormDynamicQuant of an unrounded sum, once for each of two smoothing scales.

    It is behind `npu_add_rms_norm_dynamic_quant`. The sum is returned too.
    """

    epsilon: float = param(1e-6, Float(), "Added to the mean square.")
    output_mask: tuple[int, ...] = param((1, 0), Ints(), "Which of the two results exist.")

    modes = {"first": {}, "both": {"output_mask": (1, 1)}, "second": {"output_mask": (0, 1)}}
    rules = [
        Require(
            "mask",
            "output_mask in ((1, 0), (0, 1), (1, 1))",
            "Pass two flags, and set at least one.",
        ),
        Require("rank", "2 <= x1.rank <= 8", "View it as [rows, width]."),
        Require(
            "smooth-scales",
            "(output_mask[0] or not smoothScale1) and (output_mask[1] or not smoothScale2)",
            "Leave out the scale of a result that is masked off.",
        ),
    ]
    kernel, oracle = kernels.add_rms_norm_dynamic_quant, reference.add_rms_norm_dynamic_quant
    sizes = RmsNormDynamicQuant.sizes
    work = Work(vector="(6 + 3 * sum(output_mask)) * rows * width")

    @property
    def _made(self) -> list[int]:
        return [n for n, flag in zip((1, 2), self.output_mask, strict=False) if flag]

    @property
    def inputs(self) -> Tensors:
        smooth = {
            f"smoothScale{n}": T("width", optional=True, fill=GAINS if n in self._made else None)
            for n in (1, 2)
        }
        return {"x1": _ROWS, "x2": _ROWS, "gamma": _GAMMA, **smooth, "beta": _BETA}

    @property
    def outputs(self) -> Tensors:
        sources = {n: ("x1", "x2", "gamma", f"smoothScale{n}", "beta") for n in self._made}
        return {
            **{f"y{n}": T("... width", "int8", made_from=sources[n]) for n in sources},
            "x": T("... width", made_from=("x1", "x2")),
            **{f"scale{n}": T("...", "float", made_from=sources[n]) for n in sources},
        }
