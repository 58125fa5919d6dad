"""From a layer's raw projections to what the delta rule takes. Arrays are float32."""

import jax
import jax.numpy as jnp
from jax import lax


def unit_rows(x: jax.Array, epsilon: float) -> jax.Array:
    """Scales the last axis to unit length. A row of zeros stays so, even without an epsilon."""
    squares = jnp.square(x).sum(-1, keepdims=True) + epsilon
    return x * lax.rsqrt(jnp.where(squares == 0, 1, squares))


def log_decay(
    g: jax.Array, a_log: jax.Array, dt_bias: jax.Array | None, lower_bound: float | None
) -> jax.Array:
    """The logarithm of each decay, from raw gates [T, H, 1] or [T, H, K].

    a_log is [H, 1], and dt_bias has the shape of one token's gates. With a `lower_bound`, the
    result lies between that and zero.
    """
    rate = jnp.exp(a_log)
    if dt_bias is not None:
        g += dt_bias
    if lower_bound is None:
        return -rate * jax.nn.softplus(g)
    return lower_bound * jax.nn.sigmoid(rate * g)
