"""Quantising to int8."""

import jax
import jax.numpy as jnp

from .core.bits import rounded


def quantise(x: jax.Array) -> jax.Array:
    """Saturates to int8 as the device does: by way of float16, so it rounds twice, ties to even."""
    return jnp.round(jnp.clip(rounded(x, jnp.float16), -128, 127)).astype(jnp.int8)


def round_to_int8(x: jax.Array) -> jax.Array:
    """Unlike `quantise`, this rounds only once."""
    return jnp.clip(jnp.round(x), -128, 127).astype(jnp.int8)


def per_row_int8(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    scale = jnp.max(jnp.abs(x), axis=-1, keepdims=True) / 127
    return round_to_int8(x / jnp.where(scale == 0, 1, scale)), scale
