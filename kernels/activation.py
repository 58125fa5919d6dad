"""Activations. Axis 0 counts rows, and values are float32."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def swiglu(x: jax.Array) -> jax.Array:
    """`silu(a) * b` for the halves of axis 1."""
    gate, value = jnp.split(x, 2, axis=1)
    return jax.nn.silu(gate) * value


def fast_gelu(x: jax.Array) -> jax.Array:
    return x * jax.nn.sigmoid(1.702 * x)


def clamped_glu(
    gate: jax.Array, value: jax.Array, limit: ArrayLike, alpha: ArrayLike = 1, bias: ArrayLike = 0
) -> jax.Array:
    """Caps the gate from above and the value on both sides, unless `limit` is 0."""
    limit = jnp.where(limit, limit, jnp.inf)
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(alpha * gate) * (jnp.clip(value, -limit, limit) + bias)
