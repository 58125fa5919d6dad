"""Valid inputs for every layout, with a peaked softmax, shuffled pages and NaN in unused rows."""

from collections.abc import Sequence

import numpy as np

from sim_npu.ops.attention.fused.checks import triangle
from sim_npu.ops.attention.fused.layouts import from_tokens
from sim_npu.ops.attention.fused.params import (
    CACHE_SCALES,
    HEAD_WIDTH,
    INT8_MODES,
    KV_LENGTHS,
    LATENT,
    Q_LENGTHS,
    ROPE,
    SCALES,
    FusedParams,
)
from sim_npu.ops.attention.sequences import query_spread
from sim_npu.ops.define.samples import (
    SCORE_SPREAD,
    emphasise_edges,
    lengths_array,
    normal,
    paged_cache,
)
from sim_npu.tensor import DType, cache_to_nz

_INT8_RMS = 73.6
_CACHES = ("nd", "merged", "nz", "int8")


def sample(
    p: FusedParams,
    rng: np.random.Generator,
    dtype: np.dtype,
    *,
    lengths: Sequence[int] = (100, 17),
    q_lengths: int | Sequence[int] | None = None,
    width: int | None = None,
    cache: str | None = None,
    masked: bool = False,
    rope: bool | None = None,
) -> dict[str, np.ndarray]:
    """Sizes: `lengths`, `q_lengths`, `width`, `cache` (nd, merged, nz or int8), `masked`, `rope`.

    Keys are paged if there is a block size, and int8 if the query's quant mode is 3. There are
    no rotary parts with several key heads in a cache, or with a sink. Without them, innerPrecise 1
    in a B layout makes the cache int8.
    """
    layout, paged, int8 = p.layout, p.block_size > 0, p.query_quant_mode == INT8_MODES[0]
    if rope is None:
        rope = not (p.has_sink or cache == "int8" or (paged and p.kv_heads > 1 and width is None))
    width = width or (LATENT if paged and rope else HEAD_WIDTH)
    if cache is None and paged and p.inner_precise == 1 and not (rope or layout.packed):
        cache = "int8"
    cache = cache or ("nz" if int8 else "nd" if rope else "merged")
    if cache not in _CACHES or not 0 < width <= LATENT:
        got = f"{cache!r} and {width}"
        raise ValueError(f"cache must be one of {_CACHES} and width 1 to {LATENT}, got {got}.")
    keys = lengths_array(lengths, "lengths")
    if q_lengths is None:
        q_lengths = (2 if p.sparse_mode else 1) if paged else lengths
    queries, batch = lengths_array(q_lengths, "q_lengths", len(keys)), len(keys)
    half = DType.BF16.numpy if int8 else dtype
    plain = np.dtype(np.int8) if int8 else half
    parts = {"key": (width, plain)}
    if width != LATENT or not rope:
        parts["value"] = (min(width, HEAD_WIDTH) if rope else width, plain)
    if rope and width in (LATENT, HEAD_WIDTH):
        parts["keyRope"] = (ROPE, half)

    def draw(counts: np.ndarray, heads: int, part: str, spread: float) -> np.ndarray:
        rows = counts.sum() if layout.packed else batch * counts.max()
        shape, kind = (rows, heads, parts[part][0]), parts[part][1]
        if kind == np.int8:
            return from_tokens(rng.integers(-127, 128, shape, np.int8), layout.axes, batch).copy()
        values = normal(rng, shape, kind, spread)
        if not layout.packed and counts.max() > 1:  # A single query row is never padding.
            values[(np.arange(counts.max()) >= counts[:, None]).ravel()] = np.nan
        return from_tokens(values, layout.axes, batch).copy()

    spread = query_spread(p.scale, width + ROPE)
    inputs = {"query": draw(queries, p.num_heads, "key", spread)}
    if "keyRope" in parts:
        rope_spread = _INT8_RMS**2 if int8 else spread
        inputs["queryRope"] = draw(queries, p.num_heads, "keyRope", rope_spread)
    if paged:
        columns = [(p.kv_heads * size, kind) for size, kind in parts.values()]
        inputs["blockTable"], drawn = paged_cache(rng, keys, columns, block_size=p.block_size)
        pools = {
            n: x.reshape(*x.shape[:2], p.kv_heads, -1) for n, x in zip(parts, drawn, strict=True)
        }
        if not int8 and (queries == 1).all() and p.scale > 0:
            own = [x.reshape(batch, p.num_heads, -1) for n, x in inputs.items() if "query" in n]
            held = [pool for name, pool in pools.items() if name != "value"]
            emphasise_edges(own, held, inputs["blockTable"], keys, p.scale)
        if cache == "int8":
            for name, slot in zip(("key", "value"), CACHE_SCALES, strict=True):
                pools[name], inputs[slot] = _quantised(rng, pools[name])
        inputs |= {name: _shaped(pool, cache) for name, pool in pools.items()}
    else:
        inputs |= {name: draw(keys, p.kv_heads, name, 1) for name in parts}
    inputs.setdefault("value", inputs["key"])
    inputs[Q_LENGTHS] = queries.cumsum(dtype=np.int32) if layout.packed else queries
    inputs[KV_LENGTHS] = keys.cumsum(dtype=np.int32) if layout.packed and not paged else keys
    if p.has_sink:
        inputs["learnableSink"] = normal(rng, (p.num_heads,), half, 2 * SCORE_SPREAD)
    if p.compressed:
        inputs["attenMask"] = triangle().astype(np.int8)
    elif masked or p.sparse_mode:
        inputs["attenMask"] = rng.random((batch, queries.max(), keys.max() + 3)) < 0.4
    if int8:
        shape = inputs["query"].shape[:-1] + (p.num_heads,) * (layout.axes == "BSH")
        scales = rng.uniform(0.7, 1.3, shape) * spread / _INT8_RMS, [1 / _INT8_RMS], [1 / 100]
        inputs |= {name: np.array(x, np.float32) for name, x in zip(SCALES, scales, strict=True)}
    return {name: inputs[name] for name in p.signature().slots if name in inputs}


def _quantised(rng: np.random.Generator, pool: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes of `[P, S, heads, width]`, with -128 in unused rows, and each channel's scale."""
    steps = rng.uniform(0.02, 0.06, pool.shape[2:]).astype(pool.dtype)
    codes = np.rint(pool.astype(np.float32) / steps.astype(np.float32)).clip(-127, 127)
    return np.nan_to_num(codes, nan=-128).astype(np.int8), steps[:, None]


def _shaped(pool: np.ndarray, cache: str) -> np.ndarray:
    """`[P, S, heads, width]` in one of the three paged forms."""
    merged = pool.reshape(*pool.shape[:2], -1)
    if cache in ("nz", "int8"):
        strips = cache_to_nz(merged[:, :, None])
        return strips.reshape(len(pool), pool.shape[2], -1, *strips.shape[2:])
    return merged if cache == "merged" else pool.swapaxes(1, 2).copy()
