"""RingMLA: prefill attention over one chunk of keys, merged with the chunks before it."""

import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sim_npu.errors import LaunchError, Status
from sim_npu.gate import Call
from sim_npu.ops.attention.prefill import OPERANDS, WIDTH, MaskKind, Prefill, draw_operands
from sim_npu.ops.attention.ring.checks import CHECKS, sanitize
from sim_npu.ops.attention.ring.params import RingParams
from sim_npu.ops.attention.ring.results import compute
from sim_npu.ops.attention.ring.signature import lengths, signature
from sim_npu.ops.define import Ints, register
from sim_npu.ops.define.protocol import Arrays, Case, Cost, Tolerance
from sim_npu.ops.define.samples import SCORE_SPREAD, lengths_array, normal
from sim_npu.ops.masks import prefill_mask
from sim_npu.reference.attention import ring as oracle
from sim_npu.tensor import DType, TensorDesc

_TYPICAL = {"head_num": 16, "qk_scale": 192**-0.5}
_LARGE = 2044
"""From this product of heads and longest length on, the tolerance is doubled."""


@register
@dataclass(frozen=True, kw_only=True)
class RingMLA(RingParams):
    """Prefill attention over one chunk of keys, merged with the result for earlier chunks.

    Launch `first_ring` on one chunk, then the default type on each of the others, passing the last
    outputs as `prevOut` and `prevLse`; the new outputs may share those buffers. The causal
    triangle starts at the top left, so mask only the chunk that holds the queries' own keys. The
    output rows of a sequence without keys are left as they were, and not copied from `prevOut`.
    Scores are float32 here. With float16 inputs the device rounds them to float16, which is less
    precise. A row whose scores overflow there is NaN here too.
    """

    modes = {
        "first": _TYPICAL | {"calc_type": "first_ring"},
        "first-unmasked": _TYPICAL | {"calc_type": "first_ring", "mask_type": "no_mask"},
        "merge": _TYPICAL | {"mask_type": "no_mask"},
        "merge-causal": _TYPICAL | {"kv_head_num": 4},
    }
    checks = CHECKS
    reuses_plan = False  # The plan depends on host data.

    signature, sanitize, compute = signature, sanitize, compute

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        tokens, heads, _ = call["query"].shape
        return [call["query"], TensorDesc(DType.FLOAT, (heads, tokens))]

    def plan(self, call: Call) -> Prefill:
        queries, keys = lengths(call)
        mask: MaskKind = "free" if self.masked else None
        return Prefill(queries, keys, np.cumsum(keys) - keys, self.heads, self.qk_scale, mask)

    def unread(self, call: Call, plan: Prefill) -> Collection[str]:
        return () if self.masked else ("mask",)

    def work_kind(self, call: Call, cost: Cost) -> str:
        return "attention_prefill"

    def cost(self, call: Call, plan: Prefill) -> Cost:
        return plan.cost(call)

    def sample(  # type: ignore[override]
        self,
        rng: np.random.Generator,
        dtype: np.dtype,
        *,
        lengths: Sequence[int] = (150, 129, 17),
        q_lengths: int | Sequence[int] | None = None,
    ) -> Arrays:
        """Sizes: `lengths` and `q_lengths`."""
        keys = lengths_array(lengths, "lengths")
        queries = keys if q_lengths is None else lengths_array(q_lengths, "q_lengths", len(keys))
        inputs = draw_operands(rng, dtype, (queries, keys), self.heads, self.qk_scale)
        inputs["mask"], q = prefill_mask(dtype), inputs["query"].shape[:2]
        inputs["seqLen"] = keys if q_lengths is None else np.stack([queries, keys])
        if self.merges:  # About as heavy as this chunk, so that both parts count.
            inputs["prevOut"] = normal(rng, (*q, WIDTH), dtype, 0.5)
            inputs["prevLse"] = normal(rng, q[::-1], np.float32, 2.0) + 2 * SCORE_SPREAD
        return inputs

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        operands = [inputs[slot] for slot in (*OPERANDS, "seqLen")]
        out, lse = oracle.ring_mla(
            *operands,
            scale=self.qk_scale,
            mask=inputs["mask"] if self.masked else None,
            prev_out=inputs.get("prevOut"),
            prev_lse=inputs.get("prevLse"),
            round_scores=False,
        )
        rows = np.atleast_2d(inputs["seqLen"])[:2]
        written = np.repeat(rows[-1] > 0, rows[0])
        skipped = ~np.pad(written, (0, len(out) - len(written)))
        out[skipped], lse[:, skipped] = 0, 0
        return [out, lse]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        """Descriptors give only the mean length, which errs on the strict side."""
        rows = max(descs["query"].shape[0], descs["key"].shape[0])
        return self._band(descs, rows / descs["seqLen"].shape[-1])

    def _band(self, descs: Mapping[str, TensorDesc], longest: float) -> Tolerance:
        band = 2**-7 if descs["query"].dtype is DType.BF16 else 2**-8
        return Tolerance(2 * band if self.head_num * longest >= _LARGE else band)

    def case_host_data(self, case: Case, slots: Sequence[str]) -> Arrays:
        """The lengths come from the row's `seqLen` key; without it there is no host data."""
        if "seqLen" not in case.json or "seqLen" not in slots:
            return {}
        try:
            return {"seqLen": np.array(Ints().from_json(case.json["seqLen"]), np.int32)}
        except ValueError:
            got = reprlib.repr(case.json["seqLen"])
            message = f"{self.name} key seqLen: expected a flat list of integers, got {got}."
            raise LaunchError(message, Status.ERROR_INVALID_PARAM, "setup", "param.type") from None

    def case_data(self, case: Case) -> Arrays:
        desc = case.descs["mask"]
        if case.kind("mask") != "customize" or desc.rank < 2:
            return {}
        hidden = prefill_mask(desc.dtype)[0, -1]
        return {"mask": np.triu(np.full(desc.shape, hidden), 1)}

    def case_tolerance(self, case: Case, inputs: Arrays, output: str) -> Tolerance:
        return self._band(case.descs, int(np.atleast_2d(inputs["seqLen"])[:2].max()))
