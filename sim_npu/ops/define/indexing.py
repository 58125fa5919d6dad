"""Moving rows by indices that the host made, whether the rows are with it or on a card.

On a card each move is one small program. There, an index past the end marks padding.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sim_npu.tensor.buffer import Data, bucket


def take(x: Data | None, at: np.ndarray) -> Data:
    """`x[at]`, or None for None. Padding reads zeros."""
    if x is None:
        return None
    return x[at] if isinstance(x, np.ndarray) else _take(x, at)


def put(whole: Data, at: np.ndarray, rows: Any) -> Data:
    """`whole`, which is used up, with `rows` at these distinct indices. Padding is dropped."""
    if not isinstance(whole, np.ndarray):
        return _put(whole, at, rows)
    whole[at] = rows
    return whole


def scattered(rows: Data, at: np.ndarray, grid: tuple[int, ...]) -> Data:
    """A `grid` of rows of zeros, with `rows` at these distinct flat indices."""
    zeros = rows.__array_namespace__().zeros((math.prod(grid), *rows.shape[1:]), rows.dtype)
    return put(zeros, at, rows).reshape(*grid, *rows.shape[1:])


def in_steps(indices: np.ndarray, most: int, padding: int) -> list[np.ndarray]:
    """At most so many rows of `indices` at a time, each step padded to a power of two."""
    size = 1 << max(most, 1).bit_length() - 1
    steps = [indices[first : first + size] for first in range(0, len(indices), size)]
    if steps:
        spare = [(0, bucket(len(steps[-1]), step=2) - len(steps[-1]))]
        steps[-1] = np.pad(
            steps[-1], spare + [(0, 0)] * (indices.ndim - 1), constant_values=padding
        )
    return steps


@jax.jit
def _take(x: jax.Array, at: jax.Array) -> jax.Array:
    if not len(x):  # JAX refuses to gather from nothing.
        return jnp.zeros(at.shape + x.shape[1:], x.dtype)
    bits = x.view(f"u{x.dtype.itemsize}")  # As floats, a NaN might lose its payload.
    return bits.at[at].get(mode="fill", fill_value=0).view(x.dtype)


@partial(jax.jit, donate_argnums=0)
def _put(whole: jax.Array, at: jax.Array, rows: Any) -> jax.Array:
    return whole.at[at].set(jnp.asarray(rows, whole.dtype), mode="drop")
