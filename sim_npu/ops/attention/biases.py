"""What masks add to paged attention's scores, cut down to the keys where that is not zero."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sim_npu.ops.define.values import is_nonzero
from sim_npu.tensor.buffer import Data, bucket

NARROWEST = 256


class Bias(NamedTuple):
    """What is added to one sequence's scores: float32 `[queries, width]`, from key `start` on."""

    start: int
    values: np.ndarray


class Biases(NamedTuple):
    """A batch's: each sequence's first biased key, and a float32 row for each query."""

    starts: np.ndarray
    rows: Data


def packed(biases: list[Bias], counts: np.ndarray) -> Biases:
    width = bucket(max(bias.values.shape[1] for bias in biases), NARROWEST)
    rows = np.zeros((counts.sum(), width), np.float32)
    for first, (_, values) in zip(np.cumsum(counts) - counts, biases, strict=True):
        rows[first : first + len(values), : values.shape[1]] = values
    return Biases(np.array([bias.start for bias in biases], np.int32), rows)


def narrowed(biases: Biases, counts: np.ndarray) -> Biases:
    """Cuts rows that are on a card. The host learns only where each one's zeros end and resume."""
    if (given := biases.rows.shape[1]) == NARROWEST:
        return biases
    owner = np.arange(len(counts)).repeat(counts)
    low, high = np.asarray(_extents(biases.rows))
    first = np.full(len(counts), given, np.int32)
    np.minimum.at(first, owner, low)
    width = bucket((high - first[owner]).max(initial=0), NARROWEST)
    return Biases(biases.starts + first, _window(biases.rows, first[owner], width))


@jax.jit
def _extents(rows: jax.Array) -> jax.Array:
    used, j = is_nonzero(rows), jnp.arange(rows.shape[1], dtype=jnp.int32)
    return jnp.stack([jnp.where(used, j, len(j)).min(1), jnp.where(used, j + 1, 0).max(1)])


@partial(jax.jit, static_argnums=2)
def _window(rows: jax.Array, first: jax.Array, width: int) -> jax.Array:
    columns = first[:, None] + jnp.arange(width)
    return jnp.take_along_axis(rows, columns, 1, mode="fill", fill_value=0)
