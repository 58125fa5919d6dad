"""The arithmetic of transformer layers, for use inside jitted kernels. Values are float32."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from .bits import Bits, narrow, widen

__all__ = ["float_product", "int8_product", "quantise", "rms_norm", "rope", "rounded"]

_STEP = 256
"""How many columns of a float weight are widened at once."""


def rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds to `dtype` and widens again. Without the barrier XLA may drop the pair of casts."""
    return widen(lax.optimization_barrier(narrow(x, dtype)))


def rms_norm(x: jax.Array, epsilon: ArrayLike) -> jax.Array:
    """Divides by the root mean square of the last axis."""
    return x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


def rope(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotary embedding that pairs each column of the first half with its twin in the second."""
    low, high = jnp.split(x, 2, axis=-1)
    return x * cos + jnp.concatenate([-high, low], axis=-1) * sin


def quantise(x: jax.Array) -> jax.Array:
    """Saturates to int8 as the device does: by way of float16, so it rounds twice, ties to even."""
    return jnp.round(jnp.clip(rounded(x, jnp.float16), -128, 127)).astype(jnp.int8)


def int8_product(x: jax.Array, weight: Bits) -> jax.Array:
    """`x @ W.T`, exact in int32, for int8 `x` [N, K] and `W` [M, K] in NZ layout [K / c, M, c].

    On a CPU the integer product is also quicker than float32 in pieces small enough to be exact.
    """
    matrix = lax.bitcast_convert_type(_matrix(weight.array, 0, x.shape[1]), jnp.int8)
    return jnp.einsum("nk,mk->nm", x, matrix, preferred_element_type=jnp.int32)


def float_product(x: jax.Array, weight: Bits) -> jax.Array:
    """`x @ W.T` in float32, for `x` [N, K] and a float `W` [M, K] in NZ layout [K / c, M, c].

    It takes a few strips at a time, so that the weight is never widened whole.
    """

    def add(total: jax.Array, first: int | jax.Array, columns: int) -> jax.Array:
        tile = widen(Bits(_matrix(weight.array, first, columns), weight.dtype))
        inputs = lax.dynamic_slice_in_dim(x, first, columns, axis=1)
        return total + jnp.einsum("nk,mk->nm", inputs, tile, precision="highest")

    steps, rest = divmod(x.shape[1], _STEP)
    total = jnp.zeros((len(x), weight.shape[1]), jnp.float32)
    if steps:
        total = lax.fori_loop(0, steps, lambda i, total: add(total, i * _STEP, _STEP), total)
    return add(total, steps * _STEP, rest) if rest else total


def _matrix(strips: jax.Array, first: int | jax.Array, columns: int) -> jax.Array:
    """Some columns of an NZ matrix, as `[M, columns]`. `first` must begin a strip."""
    _, rows, strip = strips.shape
    strips = lax.dynamic_slice_in_dim(strips, first // strip, -(-columns // strip))
    return strips.swapaxes(0, 1).reshape(rows, -1)[:, :columns]
