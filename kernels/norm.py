"""Norms. Axis 0 counts rows, and arithmetic is float32."""

import itertools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from .core.bits import Operand, rounded, widen
from .quant import dynamic_quant, static_quant


def unit_norm(x: jax.Array, epsilon: ArrayLike) -> jax.Array:
    """Divides by the root mean square of the last axis."""
    return x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


def scaled_norm(x: jax.Array, gamma: Operand, epsilon: ArrayLike) -> tuple[jax.Array, jax.Array]:
    rstd = 1 / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)
    return x * rstd * widen(gamma), rstd


def atb_rms_norm(
    x: jax.Array,
    gamma: jax.Array,
    epsilon: ArrayLike,
    model_type: int,
    precision_mode: int,
    dtype: DTypeLike,
) -> jax.Array:
    """Model type 1 scales by `gamma + 1`, and precision mode 1 rounds before it scales."""
    unit = unit_norm(x, epsilon)
    return (rounded(unit, dtype) if precision_mode else unit) * (gamma.ravel() + (model_type == 1))


def rms_norm(x: jax.Array, gamma: jax.Array, epsilon: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """`x` [N, *D] and `gamma` [*D] give the result [N, D], and 1 / rms [N, 1]."""
    return scaled_norm(x.reshape(len(x), -1), gamma.ravel(), epsilon)


def add_rms_norm(
    x1: jax.Array, x2: jax.Array, gamma: jax.Array, epsilon: ArrayLike
) -> tuple[jax.Array, ...]:
    """As `rms_norm`, of the unrounded sum, which is also returned."""
    return *rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def gemma_rms_norm(x: jax.Array, gamma: jax.Array, epsilon: ArrayLike) -> tuple[jax.Array, ...]:
    return rms_norm(x, 1 + gamma, epsilon)


def add_rms_norm_bias(
    x1: jax.Array,
    x2: jax.Array,
    gamma: jax.Array,
    beta: jax.Array | None,
    epsilon: ArrayLike,
    dtype: DTypeLike,
) -> tuple[jax.Array, ...]:
    """As `add_rms_norm`, but rounded to `dtype` before `gamma`, and in float16 at every step."""

    def step(x: jax.Array) -> jax.Array:
        return rounded(x, dtype) if dtype == jnp.float16 else x

    unit, rstd = rms_norm(step(x1 + x2), jnp.ones(1), epsilon)
    y = rounded(unit, dtype) * gamma.ravel()
    return y if beta is None else step(y) + beta.ravel(), rstd, x1 + x2


def add_rms_norm_quant(
    x1: jax.Array,
    x2: jax.Array,
    gamma: jax.Array,
    scales1: jax.Array,
    zero_points1: jax.Array | None,
    beta: jax.Array | None,
    scales2: jax.Array | None,
    zero_points2: jax.Array | None,
    epsilon: ArrayLike,
    div_mode: bool,
) -> tuple[jax.Array, ...]:
    """The norm of the sum in int8, once for each pair of scales and zero points, and the sum."""
    y = rms_norm(x1 + x2, gamma, epsilon)[0] + (0 if beta is None else beta.ravel())
    first = static_quant(y, scales1, zero_points1, div_mode)
    second = first if scales2 is None else static_quant(y, scales2, zero_points2, div_mode)
    return first, second, x1 + x2


def rms_norm_cast(
    x: jax.Array, gamma: jax.Array, epsilon: ArrayLike, dtype: DTypeLike
) -> list[jax.Array]:
    """The norm rounded to `dtype`, twice over. float16 is rounded before `gamma` too."""
    unit = unit_norm(x, epsilon)
    return [rounded((rounded(unit, dtype) if dtype == jnp.float16 else unit) * gamma, dtype)] * 2


def rms_norm_dynamic_quant(
    x: jax.Array,
    gamma: jax.Array,
    smooth: jax.Array | None,
    beta: jax.Array | None,
    epsilon: ArrayLike,
) -> tuple[jax.Array, jax.Array]:
    """The unrounded norm, plus `beta` and times `smooth`, in int8 with a scale for each row."""
    y = unit_norm(x, epsilon) * gamma
    return dynamic_quant(y if beta is None else y + beta, smooth)


def add_rms_norm_dynamic_quant(
    x1: jax.Array,
    x2: jax.Array,
    gamma: jax.Array,
    smooth1: jax.Array | None,
    smooth2: jax.Array | None,
    beta: jax.Array | None,
    epsilon: ArrayLike,
    output_mask: tuple[int, int],
) -> tuple[jax.Array, ...]:
    """The sum's norm in int8 for each `smooth` that the mask picks, the sum, and the scales."""
    x, picked = x1 + x2, itertools.compress((smooth1, smooth2), output_mask)
    pairs = (rms_norm_dynamic_quant(x, gamma, smooth, beta, epsilon) for smooth in picked)
    codes, scales = zip(*pairs, strict=True)
    return *codes, x, *scales


def layer_norm(x: jax.Array, gamma: jax.Array, beta: jax.Array, epsilon: ArrayLike) -> jax.Array:
    return unit_norm(x - x.mean(axis=-1, keepdims=True), epsilon) * gamma + beta
