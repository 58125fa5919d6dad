"""Row-wise layer operators. Axis 0 counts rows; arithmetic is float32 and results round once."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from . import layers
from .bits import Bits, Operand, narrow, widen

__all__ = [
    "add_rms_norm",
    "dynamic_quant",
    "head_product",
    "interleave_rope",
    "kv_rms_norm_rope",
    "matmul_add",
    "mla_prolog",
    "rms_norm",
    "swiglu",
]


def _norm(x: jax.Array, gamma: Operand, epsilon: ArrayLike) -> tuple[jax.Array, jax.Array]:
    rstd = 1 / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)
    return x * rstd * widen(gamma), rstd


def _rotate(x: jax.Array, cos: Operand, sin: Operand) -> jax.Array:
    """RoPE of neighbouring channels, which are left de-interleaved: even ones, then odd ones."""
    return layers.rope(jnp.concatenate([x[..., ::2], x[..., 1::2]], -1), widen(cos), widen(sin))


def _int8(x: jax.Array) -> jax.Array:
    """Unlike `layers.quantise`, this rounds only once."""
    return jnp.clip(jnp.round(x), -128, 127).astype(jnp.int8)


def _per_row_int8(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    scale = jnp.max(jnp.abs(x), axis=-1, keepdims=True) / 127
    return _int8(x / jnp.where(scale == 0, 1, scale)), scale


@jax.jit
def rms_norm(x: Bits, gamma: Operand, epsilon: ArrayLike) -> tuple[Bits, jax.Array]:
    """`x` [N, D] and `gamma` [D] give the result in `x`'s dtype, and float32 1 / rms [N, 1]."""
    y, rstd = _norm(widen(x), gamma, epsilon)
    return narrow(y, x.dtype), rstd


@jax.jit
def add_rms_norm(
    x1: Bits, x2: Bits, gamma: Operand, epsilon: ArrayLike
) -> tuple[Bits, jax.Array, Bits]:
    """As `rms_norm`, of the unrounded sum, which is also returned."""
    total = widen(x1) + widen(x2)
    y, rstd = _norm(total, gamma, epsilon)
    return narrow(y, x1.dtype), rstd, narrow(total, x1.dtype)


@jax.jit
def interleave_rope(x: Bits, cos: Operand, sin: Operand) -> tuple[Bits]:
    """`x` [N, H, D], with `cos` and `sin` [N, 1, D]."""
    return (narrow(_rotate(widen(x), cos, sin), x.dtype),)


@jax.jit
def dynamic_quant(x: Operand) -> tuple[jax.Array, jax.Array]:
    """`x` [N, D] as int8, and each row's float32 step [N, 1]. A row of zeros has step 0."""
    return _per_row_int8(widen(x))


@jax.jit
def head_product(x: Bits, weight: Operand) -> tuple[Bits]:
    """`x` [N, H, K] times each head's own matrix in `weight` [H, K, M]."""
    product = jnp.einsum("nhk,hkm->nhm", widen(x), widen(weight), precision="highest")
    return (narrow(product, x.dtype),)


@jax.jit
def kv_rms_norm_rope(
    kv: Bits,
    cos: Bits,
    sin: Bits,
    v: Bits | None,
    gamma: Bits,
    scales: tuple[Operand | None, Operand | None],
    epsilon: ArrayLike,
) -> tuple[Operand, ...]:
    """The key and latent rows as their caches hold them (int8 given a scale), then unquantised.

    Without `v`, `kv` [N, C + R] is a latent to normalise and R channels to rotate. With it, all of
    `kv` is normalised, its first R channels are then rotated, and `v` stands in for the latent.
    """
    x, width, rotary = widen(kv), gamma.shape[0], cos.shape[-1]
    normed, _ = _norm(x[:, :width], gamma, epsilon)
    if v is None:
        rows = _rotate(x[:, width:], cos, sin), normed
    else:
        rows = normed.at[:, :rotary].set(_rotate(normed[:, :rotary], cos, sin)), widen(v)
    stored = (
        narrow(row, kv.dtype) if scale is None else _int8(row * widen(scale))
        for row, scale in zip(rows, scales, strict=True)
    )
    return *stored, *(narrow(row, kv.dtype) for row in rows)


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
    down, _ = _norm(down, w["rmsnormGammaCq"], epsilons[0])
    if "smoothScalesCq" in w:
        down *= widen(w["smoothScalesCq"])
    up = _dequantised(*_per_row_int8(down), w["weightUqQr"], w["dequantScaleWUqQr"])
    up = up.reshape(len(up), heads, -1)
    plain = layers.rounded(up[..., :nope], half)
    absorbed = jnp.einsum("nhk,hkc->nhc", plain, widen(w["weightUk"]), precision="highest")
    query, query_scale = _per_row_int8(layers.rounded(absorbed, half))
    rotated = _rotate(up[..., nope:], widen(cos)[:, None], widen(sin)[:, None])
    divisor = jnp.where(query_scale == 0, 1, query_scale)
    query_rope = narrow(layers.rounded(rotated, half) * cache_scale / divisor, half)

    kv = _dequantised(tokens, step, w["weightDkvKr"], w["dequantScaleWDkvKr"])
    normed, _ = _norm(kv[:, :latent], w["rmsnormGammaCkv"], epsilons[1])
    key_rope = narrow(_rotate(kv[:, latent:], cos, sin), half)
    return query, query_rope, _int8(normed * cache_scale), key_rope, query_scale


@jax.jit
def swiglu(x: Bits) -> tuple[Bits]:
    """`silu(a) * b` for the halves of `x` [N, 2 D]."""
    gate, value = jnp.split(widen(x), 2, axis=-1)
    return (narrow(jax.nn.silu(gate) * value, x.dtype),)


@jax.jit
def matmul_add(x: Bits, weight: Bits, total: Operand) -> jax.Array:
    """Float32 `total` [M, N] plus the product of `x` [K, M], transposed, and `weight` [K, N]."""
    return widen(total) + jnp.matmul(widen(x).T, widen(weight), precision="highest")
