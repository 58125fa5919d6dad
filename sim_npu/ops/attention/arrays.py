"""Steps that take NumPy arrays and arrays on a card alike, and leave each where it is."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sim_npu.tensor.buffer import Data, bucket


def jit_on_card(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs `function` as one program if its first argument is on a card, and otherwise as it is."""
    jitted = jax.jit(function)

    @functools.wraps(function)
    def run(first: Data, *rest: Any) -> Any:
        return (function if isinstance(first, np.ndarray) else jitted)(first, *rest)

    return run


def filled(array: Data, where: Data, value: float) -> Data:
    """`array[where] = value`, for flags over its leading axes. NumPy's array is changed."""
    if isinstance(array, np.ndarray):
        array[where] = value
        return array
    is_idle = isinstance(where, np.ndarray) and not where.any()
    return array if is_idle else _filled(array, where, value)


@jax.jit
def _filled(array: jax.Array, where: jax.Array, value: float) -> jax.Array:
    where = jnp.expand_dims(where, range(where.ndim, array.ndim))
    return jnp.where(where, jnp.asarray(value, array.dtype), array)


@functools.partial(jax.jit, static_argnums=2)
def regrouped(arrays: Any, rows: np.ndarray, axes: int = 1) -> Any:
    """On a card, `x[rows]` for each array, whose first `axes` count rows. Zeros follow its end."""

    def regroup(x: jax.Array) -> jax.Array:
        return jnp.take(x.reshape(-1, *x.shape[axes:]), rows, 0, mode="fill", fill_value=0)

    return jax.tree.map(regroup, arrays)


def padded_mask(mask: Data, smallest: int) -> jax.Array:
    """On a card, a mask whose height and width are padded with zeros, to compile for few shapes."""
    extra = [(0, bucket(size, smallest, 2) - size) for size in mask.shape[-2:]]
    return jnp.pad(mask, [(0, 0)] * (mask.ndim - 2) + extra)


def padded_indices(values: np.ndarray | Sequence[int], size: int) -> np.ndarray:
    padded = np.zeros(size, np.int32)
    padded[: len(values)] = values
    return padded
