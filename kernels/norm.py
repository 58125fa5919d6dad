"""Norms. Axis 0 counts rows, and arithmetic is float32."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .core.bits import Bits, Operand, narrow, rounded, widen


def unit_norm(x: jax.Array, epsilon: ArrayLike) -> jax.Array:
    """Divides by the root mean square of the last axis."""
    return x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


def scaled_norm(x: jax.Array, gamma: Operand, epsilon: ArrayLike) -> tuple[jax.Array, jax.Array]:
    rstd = 1 / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)
    return x * rstd * widen(gamma), rstd


@functools.partial(jax.jit, static_argnames=("gemma", "round_twice"))
def atb_rms_norm(
    x: Bits, gamma: Bits, epsilon: ArrayLike, *, gemma: bool, round_twice: bool
) -> tuple[Bits]:
    """Normalises `x` [N, H] and scales it by `gamma` [H], or with `gemma` by `gamma + 1`.

    `round_twice` also rounds to `x`'s dtype before the scaling.
    """
    unit = unit_norm(widen(x), epsilon)
    if round_twice:
        unit = rounded(unit, x.dtype)
    return (narrow(unit * (widen(gamma) + 1 if gemma else widen(gamma)), x.dtype),)


def rms_norm(x: jax.Array, gamma: jax.Array, epsilon: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """`x` [N, *D] and `gamma` [*D] give the result [N, D], and 1 / rms [N, 1]."""
    return scaled_norm(x.reshape(len(x), -1), gamma.ravel(), epsilon)


def add_rms_norm(
    x1: jax.Array, x2: jax.Array, gamma: jax.Array, epsilon: ArrayLike
) -> tuple[jax.Array, ...]:
    """As `rms_norm`, of the unrounded sum, which is also returned."""
    return *rms_norm(x1 + x2, gamma, epsilon), x1 + x2
