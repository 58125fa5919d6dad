"""Activations. Axis 0 counts rows; arithmetic is float32 and results round once."""

import jax
import jax.numpy as jnp

from .core.bits import Bits, narrow, widen

__all__ = ["swiglu"]


@jax.jit
def swiglu(x: Bits) -> tuple[Bits]:
    """`silu(a) * b` for the halves of `x` [N, 2 D]."""
    gate, value = jnp.split(widen(x), 2, axis=-1)
    return (narrow(jax.nn.silu(gate) * value, x.dtype),)
