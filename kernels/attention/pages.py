"""Reading runs of keys from a pool of pages."""

from typing import Literal

import jax
import jax.numpy as jnp

from ..core.bits import Operand, rearrange

Layout = Literal["nd", "nz"]


def page_size(pool: Operand, layout: Layout) -> int:
    """Returns S, for a pool of shape [N, S, 1, C] ("nd") or [N, C / c, S, c] ("nz")."""
    return pool.shape[1 if layout == "nd" else 2]


def take_pages(pool: Operand, ids: jax.Array) -> Operand:
    """Returns the pages `ids` as they are stored. Stray ids are clamped."""
    return rearrange(pool, lambda array: jnp.take(array, ids, axis=0, mode="clip"))


def as_rows(pages: Operand, layout: Layout) -> Operand:
    """Returns `pages` as [their count * S, C]."""
    rows = pages.shape[0] * page_size(pages, layout)
    return rearrange(pages, lambda x: (x.swapaxes(1, 2) if layout == "nz" else x).reshape(rows, -1))
