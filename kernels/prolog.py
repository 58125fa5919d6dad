"""MLA's int8 prologue, from hidden states to what attention and its caches take."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from .core.bits import Bits, Operand, narrow, rounded, widen
from .norm import scaled_norm
from .quant import per_row_int8, round_to_int8
from .rope import rotate_pairs

__all__ = ["mla_prolog"]


def _dequantised(x: jax.Array, row_scale: jax.Array, weight: Bits, scale: Bits) -> jax.Array:
    """An exact int8 product, times the scales of its rows [N, 1] and its columns [1, M]."""
    matrix = lax.bitcast_convert_type(weight.array, jnp.int8)
    product = jnp.matmul(x, matrix, preferred_element_type=jnp.int32)
    return product.astype(jnp.float32) * row_scale * widen(scale)


@jax.jit
def mla_prolog(
    x: Bits,
    x_scale: Bits,
    cos: Bits,
    sin: Bits,
    weights: Mapping[str, Bits],
    epsilons: tuple[ArrayLike, ArrayLike],
) -> tuple[Operand, ...]:
    """From int8 hidden states [N, K] to what int8 attention and its caches take.

    `weights` are MlaPrologV2's inputs by slot name, and `epsilons` those of the query's norm and
    the latent's. Returns the int8 query [N, H, C], its RoPE part [N, H, R], the int8 latent
    [N, C], the key's RoPE part [N, R] and the query's scale [N, H, 1]. The query's RoPE part is
    divided by the scales that attention multiplies the whole score by.
    """
    w, half = weights, cos.dtype
    heads, nope, latent = w["weightUk"].shape
    tokens, step = lax.bitcast_convert_type(x.array, jnp.int8), widen(x_scale)
    cache_scale = widen(w["quantScaleCkv"])[0, 0]

    down = _dequantised(tokens, step, w["weightDq"], w["dequantScaleWDq"])
    down, _ = scaled_norm(down, w["rmsnormGammaCq"], epsilons[0])
    if "smoothScalesCq" in w:
        down *= widen(w["smoothScalesCq"])
    up = _dequantised(*per_row_int8(down), w["weightUqQr"], w["dequantScaleWUqQr"])
    up = up.reshape(len(up), heads, -1)
    plain = rounded(up[..., :nope], half)
    absorbed = jnp.einsum("nhk,hkc->nhc", plain, widen(w["weightUk"]), precision="highest")
    query, query_scale = per_row_int8(rounded(absorbed, half))
    rotated = rotate_pairs(up[..., nope:], widen(cos)[:, None], widen(sin)[:, None])
    divisor = jnp.where(query_scale == 0, 1, query_scale)
    query_rope = narrow(rounded(rotated, half) * cache_scale / divisor, half)

    kv = _dequantised(tokens, step, w["weightDkvKr"], w["dequantScaleWDkvKr"])
    normed, _ = scaled_norm(kv[:, :latent], w["rmsnormGammaCkv"], epsilons[1])
    key_rope = narrow(rotate_pairs(kv[:, latent:], cos, sin), half)
    return query, query_rope, round_to_int8(normed * cache_scale), key_rope, query_scale
