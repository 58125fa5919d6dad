"""Some rows times one expert's matrix, which is read where it lies among the others."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from .activation import clamped_glu
from .core.bits import Bits, from_bits, narrow, rounded, widen
from .core.products import MANY_ROWS, factor, in_bfloat16
from .quant import per_row_int8, round_to_int8

_BLOCK_VALUES = 3 << 16
"""768 KiB as float32, which stays in a core's cache. A half or four times that is slower."""


class Antiquant(NamedTuple):
    """Makes an int8 weight `(weight + offset) * scale`. Each step rounds to the rows' dtype."""

    scale: Bits
    """[E, runs, N]: a row for each run of `run` rows of the weight."""
    offset: Bits | None
    run: ArrayLike


@partial(jax.jit, static_argnames=("transposed", "dtype"))
def expert_product(
    x: Bits,
    weights: Bits,
    expert: ArrayLike,
    antiquant: Antiquant | None,
    *,
    transposed: bool,
    dtype: DTypeLike,
) -> Bits:
    """`x` [M, K] times `weights[expert]`, which is [K, N] or, if `transposed`, [N, K].

    Sums are float32, or int32 for int8 rows, and are rounded to `dtype`. The matrix is widened a
    cache-sized run of its rows at a time.
    """
    exact = x.dtype == jnp.int8
    plain = exact or (x.shape[0] >= MANY_ROWS and antiquant is None and in_bfloat16(x, weights))
    _, height, width = weights.shape
    size = min(max(_BLOCK_VALUES // width // 16, 1) * 16, height)
    kind = jnp.int32 if exact else jnp.float32
    product = partial(jnp.einsum, precision="highest", preferred_element_type=kind)

    def block(first: ArrayLike, count: int) -> jax.Array:
        part = lax.dynamic_slice(weights.array, (expert, first, 0), (1, count, width))[0]
        values = factor(Bits(part, weights.dtype), plain)
        if antiquant is None:
            return values
        stored = first + jnp.arange(count)[:, None], jnp.arange(width)[None]
        k, n = stored[::-1] if transposed else stored

        def of(table: Bits) -> jax.Array:
            return widen(Bits(table.array[expert, k // antiquant.run, n], table.dtype))

        if antiquant.offset is not None:
            values = rounded(values + of(antiquant.offset), x.dtype)
        return rounded(values * of(antiquant.scale), x.dtype)

    def add(sums: jax.Array, first: ArrayLike, count: int) -> jax.Array:
        if transposed:
            part = product("mk,nk->mn", factor(x, plain), block(first, count))
            return lax.dynamic_update_slice_in_dim(sums, part, first, axis=1)
        own = factor(Bits(lax.dynamic_slice_in_dim(x.array, first, count, 1), x.dtype), plain)
        return sums + product("mk,kn->mn", own, block(first, count))

    steps, rest = divmod(height, size)
    sums = jnp.zeros((x.shape[0], height if transposed else width), kind)
    sums = lax.fori_loop(0, steps, lambda i, sums: add(sums, i * size, size), sums)
    return narrow(add(sums, steps * size, rest) if rest else sums, dtype)


def _of_row(table: Bits | None, group: Bits, default: int) -> ArrayLike:
    if table is None:
        return default
    return from_bits(Bits(jnp.take(table.array, group.array, axis=0, mode="clip"), table.dtype))


@partial(jax.jit, static_argnames="dtype")
def rescale(
    sums: Bits,
    group: Bits,
    row_scale: Bits | None,
    scale: Bits | None,
    bias: Bits | None,
    offset: Bits | None,
    *,
    dtype: DTypeLike,
) -> tuple[Bits]:
    """Finishes `sums` [M, N] with the rows of `scale`, `bias` and `offset` that `group` [M] picks.

    An int32 bias is added before the scales, and a float bias after them.
    """
    whole = bias is not None and bias.dtype == jnp.int32
    y = from_bits(sums) + _of_row(bias if whole else None, group, 0)
    if dtype == jnp.int32:
        return (narrow(y, dtype),)
    y = y.astype(jnp.float32) * _of_row(scale, group, 1)
    y = y if row_scale is None else y * widen(row_scale)[:, None]
    y = y + _of_row(None if whole else bias, group, 0) + _of_row(offset, group, 0)
    return (narrow(round_to_int8(y) if dtype == jnp.int8 else y, dtype),)


@jax.jit
def swiglu_quant(
    sums: Bits, group: Bits, row_scale: Bits, scale: Bits, limit: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """SwiGLU of the scaled halves of `sums`, as int8 [M, N / 2] and each row's scale [M, 1]."""
    (y,) = rescale(sums, group, row_scale, scale, None, None, dtype=jnp.float32)
    gate, value = jnp.split(widen(y), 2, axis=1)
    return per_row_int8(clamped_glu(gate, value, limit))
