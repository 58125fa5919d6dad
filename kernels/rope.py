"""Rotary embeddings. Axis 0 counts rows, and arithmetic is float32 unless stated."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .core.bits import Bits, Operand, narrow, rounded, widen
from .core.programs import jit


def rotate_pairs(x: jax.Array, cos: Operand, sin: Operand) -> jax.Array:
    """RoPE of neighbouring channels, which are left de-interleaved: even ones, then odd ones."""
    halves = jnp.concatenate([x[..., ::2], x[..., 1::2]], -1)
    return rotary_mul(halves, widen(cos), widen(sin), "half")


@functools.partial(jit, static_argnames="blocks")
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


def _turned(x: jax.Array, style: str) -> jax.Array:
    """Each pair (a, b) of the last axis as (-b, a). Pairs are of halves, or of neighbours."""
    axis, shape = (-2, (2, -1)) if style == "half" else (-1, (-1, 2))
    a, b = jnp.split(x.reshape(*x.shape[:-1], *shape), 2, axis)
    return jnp.concatenate([-b, a], axis).reshape(x.shape)


def rotary_mul(x: jax.Array, cos: jax.Array, sin: jax.Array, rotary_mode: str) -> jax.Array:
    return x * cos + _turned(x, rotary_mode) * sin


@functools.partial(jit, static_argnames="inverse")
def rotate_neighbours(x: Bits, cos: Bits, sin: Bits, *, inverse: bool) -> tuple[Bits]:
    """Rotates `x` [N, heads, R] by `cos` and `sin` [N, 1, R], or back by them."""
    sines = -widen(sin) if inverse else widen(sin)
    return (narrow(rotary_mul(widen(x), widen(cos), sines, "interleave"), x.dtype),)


def rotate_in_steps(
    query: jax.Array, key: jax.Array, cos: jax.Array, sin: jax.Array, dtype: DTypeLike
) -> list[jax.Array]:
    """Pairs the halves of `[N, heads, D]`. In float16 each product is rounded."""
    step = functools.partial(rounded, dtype=dtype) if dtype == jnp.float16 else widen
    return [step(x * cos) + step(_turned(x, "half") * sin) for x in (query, key)]


@functools.partial(jit, static_argnames="style")
def rotate_leading(q: Bits, k: Bits, cos: Bits, sin: Bits, *, style: str) -> list[Bits]:
    """Rotates the first R channels of `q` and `k` [N, heads, D] by `cos` and `sin` [N, R]."""

    def rotate(x: Bits) -> Bits:
        head, rest = jnp.split(widen(x), [cos.shape[1]], axis=-1)
        head = rotary_mul(head, widen(cos)[:, None], widen(sin)[:, None], style)
        return narrow(jnp.concatenate([head, rest], axis=-1), x.dtype)

    return [rotate(q), rotate(k)]
