"""Some rows times one expert's matrix, which is read where it lies."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from .activation import clamped_glu
from .core.bits import Bits, from_bits, narrow, rounded, widen
from .core.products import factor, in_bfloat16, matmul
from .core.programs import QUICK_TO_COMPILE, WIDE_VECTORS, jit
from .quant import per_row_int8, round_to_int8

_BLOCK_VALUES = 3 << 16
"""768 KiB as float32, which stays in a core's cache. A half or four times that is slower, but
blocks that are not widened to float32 are best at four times."""
_STREAMS = 8
"""For a single row, the matrix is read at this many places at once, each from start to end. The
CPU then fetches ahead at nearly the full speed of memory."""


class Antiquant(NamedTuple):
    """Makes an int8 weight `(weight + offset) * scale`. Each step rounds to the rows' dtype."""

    scale: Bits
    """[runs, N]: a row for each run of `run` rows of the weight."""
    offset: Bits | None
    run: ArrayLike


@partial(jit, xla=QUICK_TO_COMPILE | WIDE_VECTORS, static_argnames=("transposed", "dtype"))
def expert_product(
    x: Bits, matrix: Bits, antiquant: Antiquant | None, *, transposed: bool, dtype: DTypeLike
) -> Bits:
    """`x` [M, K] times `matrix`, which is [K, N] or, if `transposed`, [N, K].

    Sums are float32, or int32 for int8 rows, and are rounded to `dtype`. The matrix is read a
    cache-sized run of its rows at a time.
    """
    exact, single, (height, width) = x.dtype == jnp.int8, x.shape[0] == 1, matrix.shape
    if single and not (exact or transposed or antiquant or height % _STREAMS):
        return narrow(_one_row(x, matrix), dtype)
    half = not (single or antiquant) and in_bfloat16(x, matrix)
    size = min(max(_BLOCK_VALUES * (4 if half else 1) // width // 32, 1) * 32, height)
    plain, kind = exact or half, jnp.int32 if exact else jnp.float32
    product = partial(jnp.einsum, precision="highest", preferred_element_type=kind)

    def block(first: ArrayLike, count: int) -> jax.Array:
        part = lax.dynamic_slice_in_dim(matrix.array, first, count)
        values = factor(Bits(part, matrix.dtype), plain)
        if antiquant is None:
            return values
        stored = first + jnp.arange(count)[:, None], jnp.arange(width)[None]
        k, n = stored[::-1] if transposed else stored

        def of(table: Bits) -> jax.Array:
            return widen(Bits(table.array[k // antiquant.run, n], table.dtype))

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


def _one_row(x: Bits, matrix: Bits) -> jax.Array:
    """Widens and multiplies in one pass, twice as fast as a matrix product or a reduction."""
    weights = lax.optimization_barrier(widen(x)).reshape(_STREAMS, -1, 1)
    parts = matrix.array.reshape(_STREAMS, -1, matrix.shape[1])
    terms = sum(weights[i] * widen(Bits(parts[i], matrix.dtype)) for i in range(_STREAMS))
    return matmul(jnp.ones((1, parts.shape[1]), jnp.float32), lax.optimization_barrier(terms))


def _of_row(table: Bits | None, group: Bits, default: int) -> ArrayLike:
    if table is None:
        return default
    return from_bits(Bits(jnp.take(table.array, group.array, axis=0, mode="clip"), table.dtype))


@partial(jit, static_argnames="dtype")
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


@jit
def swiglu_quant(
    sums: Bits, group: Bits, row_scale: Bits, scale: Bits, limit: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """SwiGLU of the scaled halves of `sums`, as int8 [M, N / 2] and each row's scale [M, 1]."""
    (y,) = rescale(sums, group, row_scale, scale, None, None, dtype=jnp.float32)
    gate, value = jnp.split(widen(y), 2, axis=1)
    return per_row_int8(clamped_glu(gate, value, limit))
