"""The widths that fused infer attention has kernels for, and what each of those asks."""

from collections.abc import Callable, Iterator
from functools import partial

from sim_npu.gate import Call, Rule
from sim_npu.gate.signature import Problem
from sim_npu.ops.attention.fused.layouts import Layout
from sim_npu.ops.attention.fused.params import BAND, CAUSAL, HEAD_WIDTH, LATENT, FusedParams, rule

_LATENT_ONLY = (Layout.BSH_NBSD, Layout.BSND_NBSD, Layout.BNSD_NBSD, Layout.TND_NTD)
_LATENT_LAYOUTS = (Layout.BSH, Layout.BSND, Layout.BNSD, Layout.TND, *_LATENT_ONLY)
_MAX_HEADS = 128
_PAIRS = ((64, 64), (128, 128), (192, 128), (192, 192))
"""The key and value widths that every packed layout takes."""
_ROUTE = (
    "equal and at most 256 in sparse mode 0, 3 or 4 with innerPrecise 0, for keys that are unpaged "
    "or in a cache [P, S, N * D] or [P, N, S, 256] with S up to 512"
)
_LIMITS = (
    "without RoPE, at most 256 heads outside TND; in TND, no mask of mode 0 for grouped heads, a "
    "window that holds a key, and cache rows of at most 65535 values"
)


def _on_route(p: FusedParams, call: Call) -> bool:
    """Whether the device's kernel for any head size serves the call.

    vLLM-Ascend's recipes for Qwen3.5 show that it takes a cache of rank 4, if only at their width.
    """
    (width, value_width), key = p.widths(call), call["key"]
    ranks = (3, 4) if width == 256 else (3,)
    return (
        (p.layout, p.inner_precise, "queryRope" in call) == (Layout.TND, 0, False)
        and width == value_width <= 256
        and p.sparse_mode in (0, CAUSAL, BAND)
        and ("blockTable" not in call or (key.rank in ranks and key.shape[-2] <= 512))
    )


def width_rules(p: FusedParams) -> Iterator[Rule]:
    layout, heads = p.layout, p.num_heads

    def bad_pair(call: Call) -> Problem:
        fits = p.widths(call) in ((LATENT, LATENT), (HEAD_WIDTH, HEAD_WIDTH))
        return "queryRope" in call and not fits and f"{p.widths(call)}"

    def at(width: int, wrong: bool, got: object) -> Callable[[Call], Problem]:
        """For parameters that are `wrong` beside rotary parts and heads of this width."""
        return lambda call: (
            wrong and "queryRope" in call and p.widths(call)[0] == width and f"{got}"
        )

    text = f"a query and value that are both {LATENT} or both {HEAD_WIDTH} wide beside RoPE"
    yield rule(
        "rope-widths", None, text, bad_pair, "Keep the rotary part out of the query and key."
    )

    text, got = f"numKeyValueHeads 1 at D = {LATENT}", at(LATENT, p.kv_heads != 1, p.kv_heads)
    yield rule("latent-kv-heads", None, text, got, "All heads share one latent.")

    padded = 1 << (heads - 1).bit_length()
    text = f"a number of heads that is a power of two up to {_MAX_HEADS} at D = {LATENT}"
    fix = "Pad the heads to the next power of two, or split them between calls."
    if heads < padded <= _MAX_HEADS:
        fix = f"Pad the query and its RoPE to {padded} heads, and drop the output's extra heads."
    yield rule(
        "latent-heads", "query", text, at(LATENT, heads != min(padded, _MAX_HEADS), heads), fix
    )

    text = f"one of {', '.join(each.name for each in _LATENT_LAYOUTS)} at D = {LATENT}"
    got = at(LATENT, layout not in _LATENT_LAYOUTS, layout.name)
    yield rule("latent-layout", None, text, got, "Transpose the query, or the output afterwards.")

    text = f"neither an NBSD output nor TND_NTD at D = {HEAD_WIDTH} with RoPE"
    got = at(HEAD_WIDTH, layout in _LATENT_ONLY, layout.name)
    yield rule("expanded-layout", None, text, got, "Transpose the output afterwards.")

    def bad_widths(call: Call) -> Problem:
        pair = p.widths(call)
        fits = all(width % 16 == 0 and width <= LATENT for width in pair)
        fits = pair in _PAIRS or _on_route(p, call) if layout.packed else fits
        return "queryRope" not in call and not fits and f"{pair}"

    allowed = f"multiples of 16 up to {LATENT}"
    if layout.packed:
        allowed = f"one of {', '.join(map(str, _PAIRS))}" + f", or {_ROUTE}" * (
            layout is Layout.TND
        )
    text = f"key and value widths that are {allowed}, without RoPE"
    yield rule("widths", None, text, bad_widths, "Pass the rotary parts separately, or pad.")


def _beyond_limits(p: FusedParams, call: Call) -> Problem:
    if not _on_route(p, call):
        many = not p.layout.packed and "queryRope" not in call and p.num_heads > 256
        return many and f"{p.num_heads} heads"
    own_mask = not p.sparse_mode and "attenMask" in call
    reach, row = p.pre_tokens + p.next_tokens, call.dim("key", 2)
    return (
        (own_mask and p.kv_heads < p.num_heads and "a mask in sparse mode 0 with grouped heads")
        or (p.sparse_mode == BAND and reach < 0 and f"preTokens + nextTokens = {reach}")
        or ("blockTable" in call and row > 65535 and f"cache rows of {row} values")
    )


def grouped_rules(p: FusedParams) -> Iterator[Rule]:
    """For a call without rotary parts, as GQA models make it."""
    fix = "Pass sparseMode 3 for causal attention, or split the heads."
    yield rule("grouped-limits", None, _LIMITS, partial(_beyond_limits, p), fix)

    def bad_sink(call: Call) -> Problem:
        sink, width = call["learnableSink"], p.widths(call)[1]
        return (
            ((sink.dtype, sink.shape) != (call["query"].dtype, (p.num_heads,)) and f"({sink})")
            or (p.layout not in (Layout.TND, Layout.NTD_TND) and p.layout.name)
            or (width not in (64, 128) and f"values {width} wide")
            or (p.inner_precise != 0 and f"innerPrecise {p.inner_precise}")
        )

    if p.has_sink:
        text = "a sink [N] of the query's dtype, TND or NTD_TND, Dv 64 or 128 and innerPrecise 0"
        yield rule("sink", None, text, bad_sink, "Change that.")
