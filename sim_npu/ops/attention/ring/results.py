"""RingMLA's outputs: this chunk's attention, merged with that of the chunks before."""

from collections.abc import Collection

import numpy as np

from sim_npu.gate import Call
from sim_npu.kernels import merge_attention
from sim_npu.ops.attention.arrays import filled
from sim_npu.ops.attention.prefill import WIDTH, Prefill
from sim_npu.ops.attention.ring.params import RingParams
from sim_npu.ops.attention.updates import in_tiles
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Rows, Taint, Writes
from sim_npu.tensor.buffer import Data


def compute(p: RingParams, call: Call, plan: Prefill, spoiled: Collection[int]) -> Writes:
    out, lse = plan.attend(call, spoiled)
    blind = lse == -np.inf  # The kernel is lenient, but on the device that softmax divides 0 by 0.
    out, lse = filled(out, blind, np.nan), filled(lse, blind, np.nan)
    if p.merges:
        prev_out, prev_lse = call.data("prevOut")[: len(out)], call.data("prevLse").T[: len(out)]
        outs = [x.reshape(-1, WIDTH) for x in (out, prev_out)]
        merged, total = in_tiles(merge_attention, outs, [lse.ravel(), prev_lse.ravel()])
        out, lse = merged.reshape(out.shape), total.reshape(lse.shape)
        unweighted = prev_lse == -np.inf  # The device multiplies by that zero, which keeps a NaN.
        if unweighted.any():
            kept = prev_out.__array_namespace__().isfinite(prev_out)
            out = filled(out, unweighted[..., None] & ~kept, np.nan)
    written = plan.live[plan.owner] | np.isin(plan.owner, list(spoiled))
    return _writes(call, out, lse, np.flatnonzero(written))


def _writes(call: Call, out: Data, lse: Data, at: np.ndarray) -> Writes:
    """Writes the tokens `at`. The device leaves a sequence without keys as it was."""
    tokens, heads, _ = call["query"].shape
    out_taint, lse_taint = _taints(call)
    if len(at) == tokens and out_taint is None:
        return {"output": out, "softmaxLse": lse.T}

    def rows(data: Data, index: np.ndarray, found: Taint | None) -> Rows:
        picked = found and Taint(found.rows[at].ravel(), found.origin)
        return Rows(index.ravel(), data[at].reshape(index.size, data.shape[2]), picked)

    token, head = at[:, None], np.arange(heads)
    return {
        "output": rows(out, token * heads + head, out_taint),
        "softmaxLse": rows(lse[..., None], head * tokens + token, lse_taint),
    }


def _taints(call: Call) -> tuple[Taint | None, Taint | None]:
    """Which `[tokens, heads]` of each output come from uninitialised queries or earlier results."""
    tokens, heads, _ = call["query"].shape
    joined: list[Taint | None] = []
    found = None
    for slot in ("query", "queryRope", "prevLse", "prevOut"):
        if slot in call and (new := taint(call, slot, rows=tokens * heads)):
            pairs = new.rows.reshape(call[slot].shape[:2])
            pairs = pairs.T if slot == "prevLse" else pairs
            found = found.join(pairs) if found else Taint(pairs, new.origin)
        joined.append(found)
    return joined[-1], joined[-2]  # The log-sum-exp does not depend on prevOut.
