"""Reading runs of keys from a pool of pages."""

from typing import Literal

import jax
import jax.numpy as jnp

from .bits import Operand, rearrange, widen

__all__ = ["Layout", "page_size", "read_pages"]

Layout = Literal["nd", "nz"]


def page_size(pool: Operand, layout: Layout) -> int:
    """Returns S, for a pool of shape [N, S, 1, C] ("nd") or [N, C / c, S, c] ("nz")."""
    return pool.shape[1 if layout == "nd" else 2]


def read_pages(pool: Operand, ids: jax.Array, layout: Layout) -> jax.Array:
    """Returns the rows of pages `ids` as float32 [len(ids) * S, C]. Stray ids are clamped.

    XLA fuses the gather, the change of layout and the widening into one pass over those pages.
    """

    def rows(array: jax.Array) -> jax.Array:
        pages = jnp.take(array, ids, axis=0, mode="clip")
        if layout == "nz":
            pages = pages.swapaxes(1, 2)
        return pages.reshape(len(ids) * page_size(pool, layout), -1)

    return widen(rearrange(pool, rows))
