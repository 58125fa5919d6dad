"""The rules for a half-precision query over an int8 cache, which has a scale for each channel."""

from collections.abc import Callable, Iterator

from sim_npu.gate import Call, Rule
from sim_npu.gate.signature import Problem
from sim_npu.ops.attention.fused.params import (
    CACHE_SCALES,
    CAUSAL,
    HEAD_WIDTH,
    FusedParams,
    has_int8_cache,
    rule,
)
from sim_npu.ops.define import HALVES
from sim_npu.ops.define.unmodelled import only
from sim_npu.tensor import DType

PAGE_SIZES, MOST_ROWS = (128, 512), 16


def _scale_shapes(p: FusedParams) -> list[tuple[int, ...]]:
    """That of BNSD, and that of a token in the query's own layout."""
    heads = p.kv_heads
    own: dict[str, list[tuple[int, ...]]] = {
        "BSH": [(heads * HEAD_WIDTH,)],
        "BSND": [(heads, HEAD_WIDTH)],
    }
    return [(heads, 1, HEAD_WIDTH), *own.get(p.layout.axes, [])]


def modelled(p: FusedParams) -> Rule:
    """The device has other quantised caches, which the rules for this one must not judge."""

    def other(call: Call) -> Problem:
        scales, value = [call[slot] for slot in CACHE_SCALES if slot in call], call["value"]
        if not scales or call["query"].dtype not in HALVES:
            return None
        modes = p.query_quant_mode, p.key_quant_mode, p.value_quant_mode
        coarse = [list(x.shape) for x in scales if x.numel in (1, p.kv_heads)]
        if value.dtype is not DType.INT8:
            return value.dtype is DType.INT32 and "int4 values"
        return (
            (value.rank != 5 and f"the values {list(value.shape)}")
            or (any(modes) and f"quant modes {modes}")
            or (bool(coarse) and f"the scale {coarse[0]}")
        )

    text = (
        "with a quantised cache for a half-precision query that is int8 [P, N, D / 32, S, 32], "
        "with a scale for each channel in quant mode 0"
    )
    return only("fused-attention.modelled-int8-cache", text, other)


def rules(p: FusedParams) -> Iterator[Rule]:
    def own(name: str, text: str, got: Callable[[Call], Problem], fix: str) -> Rule:
        text = f"{text}, with an int8 cache and a half-precision query"
        return rule(f"int8-cache-{name}", None, text, lambda c: has_int8_cache(c) and got(c), fix)

    def unfit(call: Call) -> Problem:
        return (
            (p.layout.packed and p.layout.name)
            or ("queryRope" in call and "RoPE")
            or (p.inner_precise != 1 and f"innerPrecise {p.inner_precise}")
        )

    fix = "Pass the query as BNSD, and innerPrecise 1."
    yield own("form", "no T layout, no RoPE and innerPrecise 1", unfit, fix)

    def bad_pages(call: Call) -> Problem:
        widths, size = p.widths(call), p.extents(call, "key").rows
        fits = widths == (HEAD_WIDTH, HEAD_WIDTH) and size in PAGE_SIZES
        return not fits and f"the widths {widths} and pages of {size}"

    text = f"D = {HEAD_WIDTH} and pages of {' or '.join(map(str, PAGE_SIZES))} tokens"
    yield own("pages", text, bad_pages, "Change that, or keep the cache in half precision.")

    def bad_rows(call: Call) -> Problem:
        rows = p.extents(call, "query").rows
        wrong = rows > MOST_ROWS or (rows > 1 and p.sparse_mode != CAUSAL)
        return wrong and f"{rows} in sparse mode {p.sparse_mode}"

    text = f"one query row, or up to {MOST_ROWS} in sparse mode {CAUSAL}"
    yield own("rows", text, bad_rows, "For a prompt, gather its pages and dequantise them.")

    def bad_scale(call: Call) -> Problem:
        for slot in CACHE_SCALES:
            if call[slot].dtype != call["query"].dtype or call[slot].shape not in _scale_shapes(p):
                return f"({call[slot]}) for {slot}" if slot in call else f"nothing for {slot}"
        return None

    shapes = " or ".join(str(list(shape)) for shape in _scale_shapes(p))
    text = f"a key and a value scale {shapes} of the query's dtype"
    fix = "Pass both. The first version of the call names them key_ and value_antiquant_scale."
    yield own("scales", text, bad_scale, fix)
