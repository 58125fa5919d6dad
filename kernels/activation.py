"""Activations. Axis 0 counts rows, and values are float32."""

import jax
import jax.numpy as jnp


def swiglu(x: jax.Array) -> jax.Array:
    """`silu(a) * b` for the halves of axis 1."""
    gate, value = jnp.split(x, 2, axis=1)
    return jax.nn.silu(gate) * value
