"""Reading and writing a few rows of a large array, in time that does not depend on its size."""

from functools import partial

import jax

__all__ = ["put_rows", "take_rows"]


@partial(jax.jit, donate_argnums=0)
def put_rows(pool: jax.Array, at: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns `pool`, viewed as rows like `rows` [n, width], with those `at` [n] replaced.

    Indices past the end are dropped. `pool` is donated. The write is a program of its own because
    XLA copies a donated array that the same program also reads.
    """
    flat = pool.reshape(-1, rows.shape[1])
    return flat.at[at].set(rows, mode="drop").reshape(pool.shape)


@partial(jax.jit, static_argnames="width")
def take_rows(pool: jax.Array, at: jax.Array, width: int) -> jax.Array:
    """Returns the rows `at` of `pool`, viewed as rows of `width` elements."""
    return pool.reshape(-1, width)[at]
