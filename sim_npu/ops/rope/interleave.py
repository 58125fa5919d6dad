"""Rotary embedding of neighbouring channels, as MLA stores them."""

from types import SimpleNamespace

import numpy as np

from sim_npu.kernels import rope as kernels
from sim_npu.ops.define import Arrays, Require, Rowwise, T, TorchCall, Work, register
from sim_npu.ops.define.samples import rotations
from sim_npu.reference import rope as reference

_TABLE = T(
    "batch 1 tokens 64 | batch 1 1 64",
    fill=None,
    fix="For packed tokens, view x as [tokens, heads, 1, 64] and the tables as [tokens, 1, 1, 64].",
)


@register
class InterleaveRope(Rowwise):
    """Rotary embedding for channels that are paired with their neighbours.

    The result is not interleaved again: it holds the 32 rotated even channels, then the odd ones,
    as KvRmsNormRopeCache stores keys.
    """

    rows = "batch heads tokens"
    inputs = {"x": T("batch heads tokens 64"), "cos": _TABLE, "sin": _TABLE}
    outputs = {"y": T("batch heads tokens 64")}
    rules = [Require("tables", "cos.shape == sin.shape", "Give both the same tokens.")]
    kernel, oracle = kernels.rotate_pairs, reference.interleave_rope
    sizes = {"batch": 2, "heads": 4, "tokens": 3}
    work = Work(vector="3 * batch * heads * tokens * 64")
    torch = TorchCall(
        "npu::npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    )

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        return {
            **super().draw(rng, dtype, size),
            **rotations(rng, (size.batch, 1, size.tokens), dtype),
        }
