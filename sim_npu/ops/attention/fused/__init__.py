"""FusedInferAttentionScore: ACL's attention, behind both `npu_fused_infer_attention_score`s."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sim_npu.errors import UnsupportedError
from sim_npu.gate import Call, Signature
from sim_npu.ops.attention.fused import launch, lengths, samples
from sim_npu.ops.attention.fused.checks import CHECKS, sanitize
from sim_npu.ops.attention.fused.layouts import Layout
from sim_npu.ops.attention.fused.params import BAND, CAUSAL, KEYS, FusedParams
from sim_npu.ops.attention.fused.signature import signature
from sim_npu.ops.attention.paged import attention_kind
from sim_npu.ops.define.protocol import Arrays, Cost, Tolerance
from sim_npu.ops.define.registry import register
from sim_npu.reference.attention.fused import fused_attention
from sim_npu.tensor import DType, TensorDesc

_COMMON = {"num_heads": 4, "scale": 192**-0.5}
_PAGED = _COMMON | {"num_key_value_heads": 1, "block_size": 128}
_GROUPED = _PAGED | {"num_key_value_heads": 2, "input_layout": "TND"}


@register
@dataclass(frozen=True, kw_only=True)
class FusedInferAttentionScore(FusedParams):
    """Multi-head, grouped-query and latent attention, paged or not, in many layouts.

    This is the ACL operator behind both versions of `npu_fused_infer_attention_score`. Its lengths
    are int32 host data. Sparse modes 3 and 4 align the last query with the last key, and a window
    of `preTokens` holds that many keys and the query's own. A sink is one more logit for each row,
    unscaled and with a value of 0. A row that sees no key, or lies beyond its request's length,
    gets the output 0 and an lse of +inf.

    With int8, the scales of query and key multiply the rotary term too, and probabilities are
    rounded to 127ths of the largest in each 512 keys. Masks over several queries, mode 4, empty
    rows and that tile size are inferred from reading. Sparse mode 9 and the NSD layout are not
    modelled.

    A half-precision query may attend an int8 NZ cache. Each code is then multiplied by its
    channel's key or value scale, and rounded to the query's dtype; that rounding is inferred.
    """

    modes = {
        "decode": _PAGED | {"input_layout": "BNSD_NBSD"},
        "decode-int8": _PAGED | {"input_layout": "BSND_NBSD", "query_quant_mode": 3},
        "spec": _PAGED | {"input_layout": "TND_NTD", "sparse_mode": CAUSAL},
        "prefill": _COMMON | {"input_layout": "TND", "softmax_lse_flag": True},
        "gqa": _GROUPED | {"sparse_mode": CAUSAL},
        "gqa-int8-cache": _GROUPED | {"input_layout": "BNSD", "inner_precise": 1},
        "gqa-window-sink": _GROUPED
        | {"sparse_mode": BAND, "pre_tokens": 30, "next_tokens": 0, "has_sink": True},
    }
    checks = CHECKS
    spaced = KEYS
    reuses_plan = False  # The plan depends on host data.

    plan, sanitize, compute, cost = lengths.plan, sanitize, launch.compute, launch.cost
    sample = samples.sample  # type: ignore[assignment]

    def signature(self) -> Signature:
        if self.layout is Layout.NSD:
            raise UnsupportedError(f"{self.name}: the NSD layout is not modelled. Use BNSD.")
        if self.sparse_mode > BAND:
            message = f"{self.name}: sparse mode {self.sparse_mode} is not modelled. Use 0 to 4."
            raise UnsupportedError(message)
        return signature(self)

    def work_kind(self, call: Call, cost: Cost) -> str:
        wide = "mla_decode" if "queryRope" in call else "attention_decode"
        return attention_kind(call, cost, wide)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return fused_attention(self, inputs)[: 1 + self.softmax_lse_flag]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        if output == "softmaxLse":
            return Tolerance(2**-14)
        bands = {DType.FLOAT16: 2**-10, DType.BF16: 2**-7}
        return Tolerance(bands.get(descs["query"].dtype, 2**-6))
