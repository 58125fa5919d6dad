"""Rotary embeddings. Axis 0 counts rows, and arithmetic is float32 unless stated."""

import functools

import jax
import jax.numpy as jnp

from .core.bits import Bits, Operand, narrow, rounded, widen


def rotate_halves(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotary embedding that pairs each column of the first half with its twin in the second."""
    low, high = jnp.split(x, 2, axis=-1)
    return x * cos + jnp.concatenate([-high, low], axis=-1) * sin


def rotate_pairs(x: jax.Array, cos: Operand, sin: Operand) -> jax.Array:
    """RoPE of neighbouring channels, which are left de-interleaved: even ones, then odd ones."""
    return rotate_halves(jnp.concatenate([x[..., ::2], x[..., 1::2]], -1), widen(cos), widen(sin))


@functools.partial(jax.jit, static_argnames="blocks")
def rope(q: Bits, k: Bits, cos: Bits, sin: Bits, *, blocks: int) -> tuple[Bits, Bits]:
    """Rotates `q` and `k` [N, heads * D] by each row's `cos` and `sin` [N, D].

    A head is an even number of `blocks`, of which neighbours pair up. Float16 tables make the
    arithmetic float16: both products are rounded, and then their sum.
    """
    rows, size = cos.shape
    paired = (rows, -1, blocks // 2, 2, size // blocks)

    def times(x: jax.Array, table: Bits) -> jax.Array:
        product = x * widen(table).reshape(paired)
        return rounded(product, table.dtype) if table.dtype == jnp.float16 else product

    def rotate(x: Bits) -> Bits:
        heads = widen(x).reshape(paired)
        turned = jnp.stack([-heads[..., 1, :], heads[..., 0, :]], axis=-2)
        return narrow((times(heads, cos) + times(turned, sin)).reshape(x.shape), x.dtype)

    return rotate(q), rotate(k)
