"""What fused infer attention asks of a call without rotary parts, as GQA models make it."""

from collections.abc import Iterator
from functools import partial

from sim_npu.gate import Call, Rule, aclnn, require
from sim_npu.gate.signature import Problem
from sim_npu.ops.attention.fused.layouts import Layout
from sim_npu.ops.attention.fused.params import BAND, CAUSAL, FusedParams

PAIRS = ((64, 64), (128, 128), (192, 128), (192, 192))
"""The key and value widths that every packed layout takes."""
ROUTE = (
    "equal and at most 256 in sparse mode 0, 3 or 4 with innerPrecise 0, for keys that are unpaged "
    "or in a cache [P, S, N * D] with S up to 512"
)
_LIMITS = (
    "without RoPE, at most 256 heads outside TND; in TND, no mask of mode 0 for grouped heads, a "
    "window that holds a key, and cache rows of at most 65535 values"
)


def _widths(p: FusedParams, call: Call) -> tuple[int, int]:
    return p.extents(call, "query").width, p.extents(call, "value").width


def on_route(p: FusedParams, call: Call) -> bool:
    """Whether the device's kernel for any head size serves the call."""
    (width, value_width), key = _widths(p, call), call["key"]
    return (
        (p.layout, p.inner_precise, "queryRope" in call) == (Layout.TND, 0, False)
        and width == value_width <= 256
        and p.sparse_mode in (0, CAUSAL, BAND)
        and ("blockTable" not in call or (key.rank == 3 and key.shape[1] <= 512))
    )


def _beyond_limits(p: FusedParams, call: Call) -> Problem:
    if not on_route(p, call):
        many = not p.layout.packed and "queryRope" not in call and p.num_heads > 256
        return many and f"{p.num_heads} heads"
    own_mask = not p.sparse_mode and "attenMask" in call
    reach, row = p.pre_tokens + p.next_tokens, call.dim("key", 2)
    return (
        (own_mask and p.kv_heads < p.num_heads and "a mask in sparse mode 0 with grouped heads")
        or (p.sparse_mode == BAND and reach < 0 and f"preTokens + nextTokens = {reach}")
        or ("blockTable" in call and row > 65535 and f"cache rows of {row} values")
    )


def rules(p: FusedParams) -> Iterator[Rule]:
    fix = "Pass sparseMode 3 for causal attention, or split the heads."
    beyond = partial(_beyond_limits, p)
    yield require("fused-attention.grouped-limits", _LIMITS, beyond, fix, status=aclnn.TILING)

    def bad_sink(call: Call) -> Problem:
        sink, width = call["learnableSink"], _widths(p, call)[1]
        return (
            ((sink.dtype, sink.shape) != (call["query"].dtype, (p.num_heads,)) and f"({sink})")
            or (p.layout not in (Layout.TND, Layout.NTD_TND) and p.layout.name)
            or (width not in (64, 128) and f"values {width} wide")
            or (p.inner_precise != 0 and f"innerPrecise {p.inner_precise}")
        )

    if p.has_sink:
        text = "a sink [N] of the query's dtype, TND or NTD_TND, Dv 64 or 128 and innerPrecise 0"
        yield require("fused-attention.sink", text, bad_sink, "Change that.", status=aclnn.TILING)
