"""Quantising to int8."""

import jax
import jax.numpy as jnp

from .core.bits import Operand, rounded, widen

__all__ = ["dynamic_quant", "per_row_int8", "quantise", "round_to_int8"]


def quantise(x: jax.Array) -> jax.Array:
    """Saturates to int8 as the device does: by way of float16, so it rounds twice, ties to even."""
    return jnp.round(jnp.clip(rounded(x, jnp.float16), -128, 127)).astype(jnp.int8)


def round_to_int8(x: jax.Array) -> jax.Array:
    """Unlike `quantise`, this rounds only once."""
    return jnp.clip(jnp.round(x), -128, 127).astype(jnp.int8)


def per_row_int8(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    scale = jnp.max(jnp.abs(x), axis=-1, keepdims=True) / 127
    return round_to_int8(x / jnp.where(scale == 0, 1, scale)), scale


@jax.jit
def dynamic_quant(x: Operand) -> tuple[jax.Array, jax.Array]:
    """`x` [N, D] as int8, and each row's float32 step [N, 1]. A row of zeros has step 0."""
    return per_row_int8(widen(x))
