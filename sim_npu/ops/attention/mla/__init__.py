"""MultiLatentAttention: paged decode in its four forms, and dense prefill."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Signature
from sim_npu.ops.attention.mla import paged, paged_checks, paged_signature, prefill, samples
from sim_npu.ops.attention.mla.params import MlaParams
from sim_npu.ops.attention.mla.prefill_signature import signature as prefill_signature
from sim_npu.ops.attention.paged import attention_kind
from sim_npu.ops.define.protocol import Arrays, Cost, Tolerance, Write
from sim_npu.ops.define.registry import register
from sim_npu.reference.attention import mla as oracle
from sim_npu.tensor import DType, TensorDesc

_PAGED = {"head_num": 16, "kv_head_num": 1, "qk_scale": 192**-0.5, "cache_mode": "krope_ctkv"}
_PREFILL = _PAGED | {"kv_head_num": 16, "calc_type": "prefill"}
_STATUS = {"calc_type": "spec_and_ring", "mask_use_status_type": "batch_mask"}

_SCRATCH_PER_CORE = 2 * 128 * 512 * (4 + 2 + 4)
"""Our estimate: scores, probabilities and accumulator of a 128 x 512 tile, double-buffered."""

NAN_SCALE = Check(
    "mla.nan-scale", "warning", "qkScale is NaN, which creation lets through.", "Pass a number."
)


@register
@dataclass(frozen=True, kw_only=True)
class MultiLatentAttention(MlaParams):
    """Attention over a paged cache of latents, or un-absorbed prefill attention.

    In the paged modes each head's query meets one shared latent per token, which is both key and
    value, and one rotary key. The operator reads the cache and never writes it.
    """

    modes = {
        "decode": _PAGED,
        "decode-nz": _PAGED | {"cache_mode": "nzcache"},
        "decode-int8": _PAGED | {"cache_mode": "int8_nzcache"},
        "spec": _PAGED | {"calc_type": "spec", "mask_type": "spec"},
        "spec-mask-free": _PAGED | {"calc_type": "spec", "mask_type": "mask_free"},
        "ring": _PAGED | {"calc_type": "ring"},
        "spec-ring": _PAGED | _STATUS | {"head_num": 128, "mask_type": "mask_free"},
        "spec-ring-int8": _PAGED | _STATUS | {"cache_mode": "int8_nzcache"},
        "prefill": _PREFILL,
        "prefill-mask-free": _PREFILL | {"mask_type": "mask_free"},
        "prefill-causal": _PREFILL | {"mask_type": "causal_mask", "kv_head_num": 4},
        "prefill-window": _PREFILL | {"mask_type": "swa_norm", "window_size": 100},
    }
    refused_modes = {"spec-causal": _PAGED | {"calc_type": "spec", "mask_type": "causal_mask"}}
    checks = (NAN_SCALE, *paged_checks.CHECKS, *prefill.CHECKS)
    reuses_plan = False  # The plan depends on host data.

    def signature(self) -> Signature:
        return (prefill_signature if self._prefill else paged_signature.signature)(self)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        query, mode = call["query"], self.mode
        out = TensorDesc(call["queryRope"].dtype, query.shape, query.format)
        if not mode.ring:
            return [out]
        dtype = DType.FLOAT if mode.int8 else out.dtype
        return [out, replace(out, dtype=dtype, shape=(*query.shape[:-1], 1))]

    def plan(self, call: Call) -> Any:
        return (prefill.plan if self._prefill else paged.plan)(self, call)

    def variant(self, plan: Any) -> str:
        return "" if self._prefill else f"the {'per-token' if plan.per_token else 'table'} path"

    def scratch_bytes(self, call: Call) -> int:
        return call.chip.cube_cores * _SCRATCH_PER_CORE

    def unread(self, call: Call, plan: Any) -> Collection[str]:
        return ("maskUseStatus",) if self._prefill else plan.unread

    def sanitize(self, call: Call, plan: Any) -> Iterable[Hazard]:
        if math.isnan(self.qk_scale):
            yield NAN_SCALE.found(call, "has a qkScale of NaN, so every output is NaN")
        yield from (prefill.sanitize if self._prefill else paged_checks.sanitize)(self, call, plan)

    def compute(self, call: Call, plan: Any, spoiled: Collection[int]) -> Mapping[str, Write]:
        return (prefill.compute if self._prefill else paged.compute)(self, call, plan, spoiled)

    def work_kind(self, call: Call, cost: Cost) -> str:
        return attention_kind(call, cost, "mla_decode")

    def cost(self, call: Call, plan: Any) -> Cost:
        return plan.cost(call)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `lengths`, `q_lengths` and, if paged, `blocks`, `table_width`, `shared_blocks`;
        for a relaxed device also `block_size`, `latent` and `rope`."""
        return (samples.prefill if self._prefill else samples.paged)(self, rng, dtype, **sizes)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        mode, given, mask = self.mode, list(inputs.values()), inputs.get("mask")
        options = {"scale": self.qk_scale, "mask": mask, "mask_kind": self.mask_kind}
        if self._prefill:
            options.update(heads=self.head_num, kv_heads=self.kv_head_num, window=self.window_size)
            return [oracle.prefill(*given[:7], **options)]
        options.update(
            cache="int8" if mode.int8 else "nz" if mode.nz else "nd",
            q_seqlen=inputs.get("qSeqlen"),
            qk_descale=inputs.get("qkDescale"),
            pv_descale=inputs.get("pvDescale"),
            mask_use_status=inputs.get("maskUseStatus"),
        )
        out, lse = oracle.paged(*given[:6], **options)
        return [out, lse] if mode.ring else [out]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return Tolerance.of_attention(descs["queryRope"].dtype)
