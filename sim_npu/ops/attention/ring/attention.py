"""RingMLA's tiling and mask as arguments for the dense kernel, and the merge that follows."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from sim_npu.gate import Call
from sim_npu.kernels import Bits, merge_attention
from sim_npu.kernels.core.bits import aligned_empty
from sim_npu.ops.attention.dense import attend_dense
from sim_npu.ops.attention.dense_masks import TILE, folded_bias
from sim_npu.ops.attention.overflow import Scores
from sim_npu.ops.attention.ring.params import RingParams
from sim_npu.ops.attention.ring.signature import ROPE_WIDTH, WIDTH, lengths
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Cost, Rows, Taint, Write
from sim_npu.tensor.buffer import bucket

OPERANDS = ("query", "queryRope", "key", "keyRope", "value")

_MERGE_ROWS = 4096
"""(Token, head) pairs per call of the merge: 2 MiB, so few shapes compile and memory is bounded."""


@dataclass(frozen=True)
class Plan:
    """One entry a sequence; no length is negative."""

    queries: np.ndarray
    keys: np.ndarray
    masked: bool

    @classmethod
    def of(cls, p: RingParams, call: Call) -> "Plan":
        return cls(*lengths(call), p.masked)

    @property
    def first_key(self) -> np.ndarray:
        return np.cumsum(self.keys) - self.keys

    @property
    def live(self) -> np.ndarray:
        return (self.queries > 0) & (self.keys > 0)

    def reach(self, position: np.ndarray, sequence: Any = slice(None)) -> np.ndarray:
        """How many keys the query at `position` reads: under a mask, to the end of its tile."""
        keys = self.keys[sequence]
        return np.minimum(keys, (position // TILE + 1) * TILE) if self.masked else keys

    def tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """Each query's position and sequence."""
        return ranks_within(self.queries), np.repeat(np.arange(len(self.keys)), self.queries)


def scores(p: RingParams, call: Call, plan: Plan) -> Scores:
    (position, owner), (q, q_rope, k, k_rope) = plan.tokens(), map(call.array, OPERANDS[:4])
    start = plan.first_key[owner]
    return Scores((q, q_rope), (k, k_rope), start, start + plan.reach(position, owner), p.qk_scale)


def compute(p: RingParams, call: Call, plan: Plan, spoiled: Collection[int]) -> dict[str, Write]:
    position, owner = plan.tokens()
    undefined = np.isin(owner, list(spoiled))
    sound = plan.live[owner] & ~undefined
    first = plan.first_key[owner] * sound
    query, query_rope, key, key_rope, value = map(call.array, OPERANDS)
    out, lse = attend_dense(
        query,
        query_rope,
        key,
        key_rope,
        value,
        start=first,
        stop=first + plan.reach(position, owner) * sound,
        scale=p.qk_scale,
        bias=folded_bias(call, "mask", position, first) if p.masked else None,
    )
    # Where the kernel is lenient the device is not: a softmax over no key divides 0 by 0.
    lost = (lse == -np.inf) | scores(p, call, plan).overflows()
    out[lost], lse[lost] = np.nan, np.nan
    if p.merges:
        _merge_into(
            out, lse, call.array("prevOut")[: len(out)], call.array("prevLse").T[: len(out)]
        )
    return _writes(call, out, lse, np.flatnonzero(sound | undefined))


def _merge_into(
    out: np.ndarray, lse: np.ndarray, prev_out: np.ndarray, prev_lse: np.ndarray
) -> None:
    """Folds earlier chunks' result into `out` [T, H, 128] and `lse` [T, H], both contiguous."""
    outs = [x.view(np.uint16).reshape(-1, WIDTH) for x in (out, prev_out)]
    lses = [x.reshape(-1) for x in (lse, prev_lse)]
    size = bucket(min(lse.size, _MERGE_ROWS), _MERGE_ROWS // 16, 16)
    for top in range(0, lse.size, size):
        own, count = slice(top, top + size), min(size, lse.size - top)
        parts = aligned_empty((2, size, WIDTH), np.uint16)
        logs = np.full((2, size), -np.inf, np.float32)
        for part in range(2):
            parts[part, :count], logs[part, :count] = outs[part][own], lses[part][own]
        bits, total = merge_attention(Bits(parts, out.dtype), logs)
        outs[0][own], lses[0][own] = np.asarray(bits.array)[:count], np.asarray(total)[:count]
    unweighted = prev_lse == -np.inf  # The device multiplies by that zero, which keeps a NaN.
    kept = np.isfinite(prev_out[unweighted])
    out[unweighted] = np.where(kept, out[unweighted], out.dtype.type(np.nan))


def _writes(call: Call, out: np.ndarray, lse: np.ndarray, at: np.ndarray) -> dict[str, Write]:
    """Writes the tokens `at`. The device leaves a sequence without keys as it was."""
    tokens, heads, _ = call["query"].shape
    out_taint, lse_taint = _taints(call)
    if len(at) == tokens and out_taint is None:
        return {"output": out, "softmaxLse": lse.T}

    def rows(data: np.ndarray, index: np.ndarray, found: Taint | None) -> Rows:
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


def cost(p: RingParams, call: Call, plan: Plan) -> Cost:
    pairs = 0
    if plan.queries.sum() <= call.dim("query", 0):
        pairs = int(plan.reach(*plan.tokens()).sum())
    moved = sum(desc.nbytes for slot, desc in call.descs.items() if slot not in ("mask", "seqLen"))
    return Cost(2 * p.head_num * (2 * WIDTH + ROPE_WIDTH) * pairs, moved)
