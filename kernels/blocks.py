"""ATB's RmsNorm and Rope. Axis 0 counts rows, and arithmetic is float32 unless stated."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from . import layers
from .bits import Bits, narrow, widen

__all__ = ["rms_norm", "rope"]


@functools.partial(jax.jit, static_argnames=("gemma", "round_twice"))
def rms_norm(
    x: Bits, gamma: Bits, epsilon: ArrayLike, *, gemma: bool, round_twice: bool
) -> tuple[Bits]:
    """Normalises `x` [N, H] and scales it by `gamma` [H], or with `gemma` by `gamma + 1`.

    `round_twice` also rounds to `x`'s dtype before the scaling.
    """
    unit = layers.rms_norm(widen(x), epsilon)
    if round_twice:
        unit = layers.rounded(unit, x.dtype)
    return (narrow(unit * (widen(gamma) + 1 if gemma else widen(gamma)), x.dtype),)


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
        return layers.rounded(product, table.dtype) if table.dtype == jnp.float16 else product

    def rotate(x: Bits) -> Bits:
        heads = widen(x).reshape(paired)
        turned = jnp.stack([-heads[..., 1, :], heads[..., 0, :]], axis=-2)
        return narrow((times(heads, cos) + times(turned, sin)).reshape(x.shape), x.dtype)

    return rotate(q), rotate(k)
