"""Hyper-connections: a layer reads from several residual streams, and writes back to them all."""

from collections.abc import Sequence

import numpy as np

from sim_npu.kernels import residual as kernels
from sim_npu.ops.define import FLOATS, Arrays, Require, Rowwise, T, TorchCall, Work, register
from sim_npu.ops.define.params import Float, Int, param
from sim_npu.ops.define.samples import GAINS
from sim_npu.reference import residual as reference


@register
class HcPre(Rowwise):
    """Mixes each token's four streams into a layer's input, with weights that depend on the token.

    `post` and `comb` tell HcPost how to mix the layer's output back in. Sinkhorn's steps bring the
    sums of `comb`'s rows and columns close to 1. The product with `hcFn` is in HF32, which keeps
    ten bits of each weight's fraction. A token's results do not depend on its place in the batch.
    """

    hc_mult: int = param(4, Int(), "The number of streams. Must be 4.")
    hc_sinkhorn_iters: int = param(20, Int(), "How often the columns of `comb` are normalised.")
    norm_eps: float = param(1e-6, Float(), "Added to the mean square of the streams.")
    hc_eps: float = param(1e-6, Float(), "Added to the mixing weights, and to their sums.")

    inputs = {
        "x": T("... 4 hidden", "bf16"),
        "hcFn": T("24 4*hidden", "float", fill="(4 * hidden) ** -0.5", raw=True),
        "hcScale": T("3", "float", fill=GAINS),
        "hcBase": T("24", "float"),
    }
    outputs = {"y": T("... hidden"), "post": T("... 4", "float"), "comb": T("... 4 4", "float")}
    rules = [
        Require("streams", "hc_mult == 4", "The kernel is built for four streams."),
        Require("rank", "x.rank in (3, 4)", "View x as [tokens, 4, hidden]."),
    ]
    kernel = kernels.hc_pre
    sizes = {"rows": 5, "hidden": 256}
    work = Work(cube="2 * 24 * rows * 4 * hidden", vector="4 * rows * 4 * hidden")
    torch = TorchCall(
        "_C_ascend::npu_hc_pre_v2(Tensor x, Tensor hc_fn, Tensor hc_scale, Tensor hc_base, "
        "int hc_mult, int hc_sinkhorn_iters, float norm_eps, float hc_eps) "
        "-> (Tensor y, Tensor post, Tensor comb_frag)"
    )

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        x, weight, scale, base = (inputs[name] for name in self.inputs)
        steps = self.hc_sinkhorn_iters
        return reference.hc_pre(x, weight, scale, base, steps, self.norm_eps, self.hc_eps)


@register
class HcPost(Rowwise):
    """Gives the new streams: `post[j] * x`, plus the sum over i of `comb[i, j] * residual[i]`."""

    rows = "batch tokens"
    inputs = {
        "x": T("batch tokens hidden", FLOATS, fix="For packed tokens, add a batch axis of 1."),
        "residual": T("batch tokens streams hidden"),
        "post": T("batch tokens streams", FLOATS, fill=(0, 2)),
        "comb": T("batch tokens streams streams", "post", fill=(0, 0.5)),
    }
    outputs = {"out": T("batch tokens streams hidden")}
    kernel, oracle = kernels.hc_post, reference.hc_post
    sizes = {"batch": 2, "tokens": 5, "streams": 4, "hidden": 256}
    work = Work(vector="2 * batch * tokens * streams * (streams + 1) * hidden")
    torch = TorchCall(
        "_C_ascend::npu_hc_post(Tensor x, Tensor residual, Tensor post, Tensor comb) "
        "-> (Tensor out)"
    )
