"""Matrix products. Of a large weight, only one block is ever held as float32."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from .core.bits import Bits, narrow, rearrange, rounded, widen
from .core.products import CARD_BLOCK, MANY_ROWS, factor, in_half, matmul
from .core.programs import for_card, jit, per_platform

# 8 MiB as float32. Each step wakes threads and repacks x, so smaller blocks are slower.
_BLOCK_VALUES = 1 << 21
_FEWEST_COLUMNS = 32  # A multiple of the NZ strip, so that every block begins one.


@partial(jit, static_argnames=("columns", "transposed"))
@per_platform
def linear(x: Bits, weight: Bits, bias: Bits | None, *, columns: int, transposed: bool) -> Bits:
    """`out[m, b] = x[m, b] @ weight[b] + bias[b]`, summed in float32.

    Args:
        x: [M, B, K].
        weight: B matrices [R, C], which are [N, K] if `transposed` and else [K, N]. They come as
            [B, R, C], as [R, C] if B is 1, or in NZ layout as [B, C / c, R, c], where R and C may
            be padded with anything.
        bias: [B, N], or [N] if B is 1. One of x's dtype is added to the rounded product.
        columns: N.

    Returns:
        [M, B, N] in x's dtype.
    """
    rows, batch, depth = x.shape
    stored = weight.array if weight.array.ndim > 2 else weight.array[None]
    held = stored.shape[-2] if transposed else stored[0].size // stored.shape[-2]
    most = CARD_BLOCK if for_card() else _BLOCK_VALUES
    size = min(max(most // depth // _FEWEST_COLUMNS, 1) * _FEWEST_COLUMNS, held)
    half = (for_card() or rows >= MANY_ROWS) and in_half(x, weight)
    if half and for_card() and stored.ndim == 3:  # Whole, it is read in place. A block is a copy.
        size = held
    blocks = -(-held // size)
    inputs = rearrange(x, lambda a: a.swapaxes(0, 1)) if half else widen(x).swapaxes(0, 1)

    def step(index: jax.Array, out: jax.Array) -> jax.Array:
        b, block = jnp.divmod(index, blocks)
        first = jnp.minimum(block * size, held - size)  # The last block overlaps its neighbour.
        own = factor(rearrange(inputs, lambda a: a[b]), half)
        if transposed:
            tile = factor(Bits(_window(stored, b, (first, 0), (size, depth)), weight.dtype), half)
            part = matmul(tile, own, transposed=True)
            return lax.dynamic_update_slice(out, part[None], (b, first, 0))
        tile = factor(Bits(_window(stored, b, (0, first), (depth, size)), weight.dtype), half)
        part = matmul(own, tile)
        return lax.dynamic_update_slice(out, part[None], (b, 0, first))

    # An [N, K] weight is the tall left side of its product, so that only x needs repacking: twice
    # as fast at 8 rows. The sums stay in that order until the loop is over.
    out = jnp.zeros((batch, held, rows) if transposed else (batch, rows, held), jnp.float32)
    out = lax.fori_loop(0, batch * blocks, step, out)
    out = out.transpose((2, 0, 1) if transposed else (1, 0, 2))[..., :columns]
    if bias is not None:
        out = (rounded(out, x.dtype) if bias.dtype == x.dtype else out) + widen(bias)
    return narrow(out, x.dtype)


def _window(
    stored: jax.Array,
    b: jax.Array,
    corner: tuple[int | jax.Array, int | jax.Array],
    shape: tuple[int, int],
) -> jax.Array:
    """Part of matrix `b`, row by row. In NZ layout its first column must begin a strip."""
    if stored.ndim == 3:
        return lax.dynamic_slice(stored, (b, *corner), (1, *shape))[0]
    (row, column), (height, width), strip = corner, shape, stored.shape[3]
    extents = (1, -(-width // strip), height, strip)
    strips = lax.dynamic_slice(stored, (b, column // strip, row, 0), extents)[0]
    return strips.swapaxes(0, 1).reshape(height, -1)[:, :width]


def int8_product(x: jax.Array, weight: Bits) -> jax.Array:
    """`x @ W.T`, exact in int32, for int8 `x` [N, K] and `W` [M, K] in NZ layout [K / c, M, c].

    On a CPU the integer product is also quicker than float32 in pieces small enough to be exact.
    """
    rows = weight.array.swapaxes(0, 1).reshape(weight.shape[1], -1)[:, : x.shape[1]]
    matrix = lax.bitcast_convert_type(rows, jnp.int8)
    return jnp.einsum("nk,mk->nm", x, matrix, preferred_element_type=jnp.int32)


def matmul_add(x: jax.Array, weight: jax.Array, total: jax.Array) -> jax.Array:
    """`total` [M, N] plus the product of `x` [K, M], transposed, and `weight` [K, N]."""
    return total + jnp.matmul(x.T, weight, precision="highest")
