"""Quantising to int8."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .activation import clamped_glu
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


def of_group(table: jax.Array, group: jax.Array | None) -> jax.Array:
    """For each row, its group's row of `table`, which has one for each group or one for all."""
    table = table.reshape(-1, table.shape[-1])
    return table[:1] if group is None else jnp.take(table, group, axis=0, mode="clip")


def dynamic_quant(
    x: jax.Array, smooth: jax.Array | None = None, group: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    return per_row_int8(x if smooth is None else x * of_group(smooth, group))


def static_quant(
    x: jax.Array,
    scales: jax.Array,
    zero_points: jax.Array | None,
    div_mode: bool,
    limits: tuple[int, int] = (-128, 127),
) -> jax.Array:
    """Whole numbers within `limits`. The scales and zero points run along axis 1."""
    along = (-1, *[1] * (x.ndim - 2))
    steps = x / scales.reshape(along) if div_mode else x * scales.reshape(along)
    if zero_points is not None:
        steps += zero_points.reshape(along)
    return jnp.clip(jnp.round(steps), *map(float, limits))


def dequant_swiglu_quant(
    x: jax.Array,
    weight_scale: jax.Array | None,
    activation_scale: jax.Array | None,
    quant_scale: jax.Array | None,
    quant_offset: jax.Array | None,
    group: jax.Array | None,
    activate_left: bool,
    interleaved: bool,
    quant_mode: int,
    swiglu_mode: int,
    clamp_limit: ArrayLike,
    glu_alpha: ArrayLike,
    glu_bias: ArrayLike,
) -> tuple[jax.Array, jax.Array]:
    """`x` [N, 2 * C] gives int8 [N, C] and each row's scale, which is 0 unless it is dynamic."""
    if x.dtype == jnp.int32 and weight_scale is not None:
        x = x * of_group(weight_scale, group)
        x = x if activation_scale is None else x * activation_scale.reshape(-1, 1)
    a, b = (x[:, ::2], x[:, 1::2]) if interleaved else jnp.split(x, 2, axis=1)
    a, b = (a, b) if activate_left or interleaved else (b, a)
    y = clamped_glu(a, b, *((clamp_limit, glu_alpha, glu_bias) if swiglu_mode else (0,)))
    if quant_mode:
        return dynamic_quant(y, quant_scale, group)
    y = y if quant_scale is None else y / of_group(quant_scale, group)
    y = y if quant_offset is None else y + of_group(quant_offset, group)
    return round_to_int8(y), jnp.zeros(len(x))
