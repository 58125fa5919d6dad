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


def gelu(x: jax.Array, approximate: str) -> jax.Array:
    return jax.nn.gelu(x, approximate=approximate == "tanh")


def geglu(x: jax.Array, approximate: int, activate_left: bool) -> tuple[jax.Array, jax.Array]:
    """One half of axis 1 times the GELU of the other, and that GELU."""
    value, gate = jnp.split(x, 2, axis=1)[:: -1 if activate_left else 1]
    activated = jax.nn.gelu(gate, approximate=bool(approximate))
    return value * activated, activated


def _clipped_glu(
    gate: jax.Array, value: jax.Array, limit: jax.Array, alpha: ArrayLike, bias: ArrayLike
) -> jax.Array:
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(alpha * gate) * (jnp.clip(value, -limit, limit) + bias)


def clamped_glu(
    gate: jax.Array, value: jax.Array, limit: ArrayLike, alpha: ArrayLike = 1, bias: ArrayLike = 0
) -> jax.Array:
    """Caps the gate from above and the value on both sides, unless `limit` is 0."""
    return _clipped_glu(gate, value, jnp.where(limit, limit, jnp.inf), alpha, bias)


def clipped_swiglu(
    x: jax.Array,
    group: jax.Array | None,
    limit: jax.Array,
    alpha: ArrayLike,
    bias: ArrayLike,
    interleaved: bool,
) -> jax.Array:
    """Gate and value are the halves of axis 1, or its even and odd places. Groups are all alike."""
    gate, value = (x[:, ::2], x[:, 1::2]) if interleaved else jnp.split(x, 2, axis=1)
    return _clipped_glu(gate, value, limit, alpha, bias)


def situ_glu(x: jax.Array, beta: ArrayLike, linear_beta: ArrayLike) -> jax.Array:
    """SwiGLU of the halves of axis 1, each limited by a tanh. A `linear_beta` of 0 is no limit."""
    gate, value = jnp.split(x, 2, axis=1)
    value = jnp.where(linear_beta, linear_beta * jnp.tanh(value / linear_beta), value)
    return beta * jnp.tanh(gate / beta) * jax.nn.sigmoid(gate) * value
