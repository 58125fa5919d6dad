"""Some rows times one expert's matrix, which is read where it lies."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from . import activation, int4
from .core.bits import Bits, as_bits, from_bits, narrow, rounded, widen
from .core.products import CARD_BLOCK, factor, in_half, matmul, precision_for
from .core.programs import QUICK_TO_COMPILE, WIDE_VECTORS, for_card, jit, per_platform
from .quant import per_row_int8, round_to_int8

_BLOCK_VALUES = 3 << 16
"""768 KiB as float32, which stays in a core's cache. A half or four times that is slower, but
blocks that are not widened to float32 are best at four times."""
_STREAMS = 8
"""For a single row, the matrix is read at this many places at once, each from start to end. The
CPU then fetches ahead at nearly the full speed of memory."""


class Antiquant(NamedTuple):
    """Makes an integer weight `(weight + offset) * scale`.

    Each step rounds to the rows' dtype, but an int4 weight is rounded to bfloat16 only once.
    """

    scale: Bits
    """[runs, N]: a row for each run of `run` rows of the weight."""
    offset: Bits | None
    run: ArrayLike


@partial(jit, xla=QUICK_TO_COMPILE | WIDE_VECTORS, static_argnames=("transposed", "dtype"))
@per_platform
def expert_product(
    x: Bits, matrix: Bits, antiquant: Antiquant | None, *, transposed: bool, dtype: DTypeLike
) -> Bits:
    """`x` [M, K] times `matrix`, which is [K, N] or, if `transposed`, [N, K].

    Sums are float32, or int32 for int8 rows, and are rounded to `dtype`. A CPU reads the matrix
    a cache-sized run of its rows at a time. An int32 matrix is int4, packed along its last axis.
    """
    exact, packed = x.dtype == jnp.int8, matrix.dtype == jnp.int32
    single = x.shape[0] == 1 and not for_card()  # Only a CPU has a faster way for one row.
    height, width = matrix.shape[0], matrix.shape[1] * (int4.PER_WORD if packed else 1)
    if single and not (exact or transposed or antiquant or height % _STREAMS):
        return narrow(_one_row(x, matrix), dtype)
    half = not (single or antiquant) and in_half(x, matrix)
    most = CARD_BLOCK if for_card() else _BLOCK_VALUES * (4 if half else 1)
    size = min(max(most // width // 32, 1) * 32, height)
    plain, kind = exact or half, jnp.int32 if exact else jnp.float32
    precision = precision_for(x, matrix) if half else "highest"
    product = partial(jnp.einsum, precision=precision, preferred_element_type=kind)

    def block(first: ArrayLike, count: int) -> jax.Array:
        part = Bits(lax.dynamic_slice_in_dim(matrix.array, first, count), matrix.dtype)
        values = factor(int4.unpack(from_bits(part)).astype(jnp.int8) if packed else part, plain)
        if antiquant is None:
            return values

        def of(table: Bits) -> jax.Array:
            if transposed:
                own = lax.dynamic_slice_in_dim(table.array, first, count, axis=1)
                rows = jnp.take(own, jnp.arange(width) // antiquant.run, axis=0, mode="clip").T
            else:
                runs = (first + jnp.arange(count)) // antiquant.run
                rows = jnp.take(table.array, runs, axis=0, mode="clip")
            return widen(Bits(rows, table.dtype))

        if antiquant.offset is not None:
            values += of(antiquant.offset)
            values = values if packed and x.dtype == jnp.bfloat16 else rounded(values, x.dtype)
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


@partial(jit, xla=QUICK_TO_COMPILE | WIDE_VECTORS)
def w4a8_product(x: Bits, words: Bits, scale: jax.Array, bias: jax.Array) -> jax.Array:
    """`(x - 8) @ w * scale + bias` in float32, for int8 `x` [M, K] and int4 `words` [K, N / 8].

    `scale` [G, N] has a row for each equal run of K. The two base-16 digits of `x` are multiplied
    separately, and their scaled products are rounded to float16 and summed over the runs in it.
    """
    rows, run = from_bits(x), x.shape[1] // len(scale)
    digits = jnp.concatenate([rows >> 4, (rows & 15) - 8])

    def add(at: jax.Array, sums: jax.Array) -> jax.Array:
        own = as_bits(lax.dynamic_slice_in_dim(digits, at * run, run, axis=1))
        matrix = Bits(lax.dynamic_slice_in_dim(words.array, at * run, run), words.dtype)
        product = widen(expert_product(own, matrix, None, transposed=False, dtype=jnp.float32))
        return rounded(sums + rounded(product * scale[at], jnp.float16), jnp.float16)

    sums = lax.fori_loop(0, len(scale), add, jnp.zeros((len(digits), len(bias)), jnp.float32))
    high, low = jnp.split(sums, 2)
    return 16 * high + low + bias


@jit
@per_platform
def products_by_group(x: Bits, y: Bits, starts: jax.Array, stops: jax.Array) -> Bits:
    """[G, K, N]: for each run of the rows of `x` [M, K] and `y` [M, N], `x.T @ y` over that run.

    Rows outside the runs may hold anything, and an empty run gives zeros.
    """
    count, half = x.shape[0], in_half(x, y)
    size = min(count, 256, max(16, 1 << (count // len(starts)).bit_length() >> 1))

    def product(run: tuple[jax.Array, jax.Array]) -> jax.Array:
        start, stop = run

        def add(step: jax.Array, sums: jax.Array) -> jax.Array:
            rows = start + step * size + jnp.arange(size)
            tiles = (
                Bits(jnp.where((rows < stop)[:, None], each.array[rows], 0), each.dtype)
                for each in (x, y)
            )
            left, right = (factor(tile, half) for tile in tiles)
            return sums + matmul(left.T, right)

        zeros = jnp.zeros((x.shape[1], y.shape[1]), jnp.float32)
        return narrow(lax.fori_loop(0, -((start - stop) // size), add, zeros), x.dtype).array

    return Bits(lax.map(product, (starts, stops)), x.dtype)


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
    sums: Bits, group: Bits, row_scale: Bits, scale: Bits | None, limit: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """SwiGLU of the scaled halves of `sums`, as int8 [M, N / 2] and each row's scale [M, 1]."""
    (y,) = rescale(sums, group, row_scale, scale, None, None, dtype=jnp.float32)
    gate, value = jnp.split(widen(y), 2, axis=1)
    return per_row_int8(activation.clamped_glu(gate, value, limit))


@partial(jit, static_argnames="situ")
def gated(
    sums: Bits, group: Bits, row_scale: Bits | None, scale: Bits | None, *terms: float, situ: bool
) -> tuple[Bits] | tuple[jax.Array, jax.Array]:
    """As `swiglu_quant`, by `situ_glu` or `clamped_glu` with these terms.

    Rows that have no scale are not quantised, and keep their dtype.
    """
    y = widen(rescale(sums, group, row_scale, scale, None, None, dtype=jnp.float32)[0])
    gate, value = jnp.split(y, 2, axis=1)
    y = activation.situ_glu(y, *terms) if situ else activation.clamped_glu(gate, value, *terms)
    return (narrow(y, sums.dtype),) if row_scale is None else per_row_int8(y)
