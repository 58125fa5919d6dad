"""MLA's prologue, from hidden states to what attention and its caches take."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .core.bits import Bits, Operand, from_bits, narrow, rounded, widen
from .core.programs import jit
from .norm import scaled_norm
from .quant import per_row_int8, round_to_int8
from .rope import rotate_pairs

_TILE = 128


def _product(x: jax.Array, step: Any, w: Mapping[str, Bits], name: str) -> jax.Array:
    """With an int8 weight it is exact, and then scaled by `step` [N, 1] and by each column's."""
    weight = w[f"weight{name}"]
    if weight.dtype != jnp.int8:
        return jnp.matmul(x, widen(weight), precision="highest")
    product = jnp.matmul(x, from_bits(weight), preferred_element_type=jnp.int32)
    return product.astype(jnp.float32) * step * widen(w[f"dequantScaleW{name}"])


def _in_tiles(latent: jax.Array, alpha: ArrayLike) -> tuple[jax.Array, jax.Array]:
    tiles = latent.reshape(len(latent), -1, _TILE)
    edge = alpha * jnp.abs(tiles).max(axis=2, keepdims=True)
    codes = round_to_int8(jnp.clip(tiles, -edge, edge) * 127 / jnp.where(edge == 0, 1, edge))
    return codes.reshape(latent.shape), edge[..., 0] / 127


@partial(jit, static_argnames="cache_mode")
def mla_prolog(
    x: Bits,
    x_scale: Bits | None,
    cos: Bits | None,
    sin: Bits | None,
    weights: Mapping[str, Bits],
    epsilons: tuple[ArrayLike, ArrayLike],
    gains: tuple[ArrayLike, ArrayLike],
    *,
    cache_mode: int,
) -> tuple[Operand, ...]:
    """From hidden states [N, K], int8 if they have a scale, to what attention and its caches take.

    `weights` are the operator's inputs by slot name. `epsilons` and `gains` are those of the
    query's norm and the latent's. The cache is 0 not quantised, or int8 with 1 one scale, 2 a scale
    for each channel, or 3 a scale for each tile of each row. Without `cos` and `sin`, the R RoPE
    channels pass through as they are.

    Returns the query [N, H, C], its RoPE part [N, H, R], the latent [N, C], the key's RoPE part
    [N, R], the query's scale [N, H, 1], the compressed query [N, Q], its scale [N, 1] and the
    tiles' scales. A scale that the mode lacks is a placeholder. In mode 1 the query is int8, and
    its RoPE part is divided by the scales that attention multiplies the whole score by.
    """
    w, half = weights, weights["weightUk"].dtype
    heads, nope, width = w["weightUk"].shape
    tokens, step = (widen(x), None) if x_scale is None else (from_bits(x), widen(x_scale))
    query_scale = inner_scale = tile_scales = jnp.zeros((len(tokens), 1))

    inner = scaled_norm(_product(tokens, step, w, "Dq"), w["rmsnormGammaCq"], epsilons[0])[0]
    inner *= gains[0]
    if w["weightUqQr"].dtype == jnp.int8:
        smooth = widen(w["smoothScalesCq"]) if "smoothScalesCq" in w else 1
        inner, inner_scale = per_row_int8(inner * smooth)
    else:
        inner = rounded(inner, half)
    up = _product(inner, inner_scale, w, "UqQr").reshape(len(tokens), heads, -1)
    plain = rounded(up[..., :nope], half)
    query = jnp.einsum("nhk,hkc->nhc", plain, widen(w["weightUk"]), precision="highest")

    kv = _product(tokens, step, w, "DkvKr")
    latent = scaled_norm(kv[:, :width], w["rmsnormGammaCkv"], epsilons[1])[0] * gains[1]
    query_rope, key_rope = up[..., nope:], kv[:, width:]
    if cos is not None and sin is not None:
        query_rope = rotate_pairs(query_rope, widen(cos)[:, None], widen(sin)[:, None])
        key_rope = rotate_pairs(key_rope, cos, sin)
    if cache_mode == 1:
        cache_scale = widen(w["quantScaleCkv"]).ravel()[0]
        query, query_scale = per_row_int8(rounded(query, half))
        query_rope = rounded(query_rope, half) * cache_scale
        query_rope /= jnp.where(query_scale == 0, 1, query_scale)
        latent = round_to_int8(latent * cache_scale)
    elif cache_mode == 2:
        latent = round_to_int8(latent * widen(w["quantScaleCkv"]))
        key_rope = round_to_int8(key_rope * widen(w["quantScaleCkr"]))
    elif cache_mode == 3:
        alpha = widen(w["kNopeClipAlpha"]).ravel()[0] if "kNopeClipAlpha" in w else 1.0
        latent, tile_scales = _in_tiles(latent, alpha)

    def stored(result: jax.Array) -> Operand:
        return result if result.dtype == jnp.int8 else narrow(result, half)

    first = map(stored, (query, query_rope, latent, key_rope))
    return *first, query_scale, stored(inner), inner_scale, tile_scales
