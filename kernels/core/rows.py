"""Reading and writing a few rows of a large array, in time that does not depend on its size."""

import math
from functools import partial

import jax
import jax.numpy as jnp

from .programs import jit


@partial(jit, donate_argnums=0)
def put_rows(pool: jax.Array, at: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns `pool`, viewed as rows like `rows` [n, width], with those `at` [n] replaced.

    Indices past the end are dropped. `pool` is donated. The write is a program of its own because
    XLA copies a donated array that the same program also reads.
    """
    window = _window(pool.shape, rows.shape[1])
    if 1 not in pool.shape or window is None or max(pool.shape) >= 2**31:
        flat = pool.reshape(-1, rows.shape[1])
        return flat.at[at].set(rows, mode="drop").reshape(pool.shape)
    # Reshaping to a shape with an axis of 1, as a one-head cache has, makes XLA's CPU back end
    # pick another layout and copy the pool there and back. So index the pool as it is.
    corner: list[jax.Array] = []
    for extent, size in zip(pool.shape[:0:-1], window[:0:-1], strict=True):
        at, index = jnp.divmod(at, extent // size)
        corner.insert(0, index * size)
    axes = tuple(range(pool.ndim))
    numbers = jax.lax.ScatterDimensionNumbers(tuple(axis + 1 for axis in axes), (), axes)
    corners = jnp.stack([at * window[0], *corner], axis=-1)
    return jax.lax.scatter(pool, corners, rows.reshape(-1, *window), numbers, mode="drop")


def _window(shape: tuple[int, ...], width: int) -> list[int] | None:
    """The box that each run of `width` elements fills in `shape`, or None if runs are not boxes."""
    window: list[int] = []
    for extent in reversed(shape):
        size = math.gcd(extent, width)
        if size not in (extent, width):
            return None
        window.insert(0, size)
        width //= size
    return window


@partial(jit, static_argnames="width")
def take_rows(pool: jax.Array, at: jax.Array, width: int) -> jax.Array:
    """Returns the rows `at` of `pool`, viewed as rows of `width` elements."""
    return jnp.take(pool.reshape(-1, width), at, axis=0, mode="clip")
