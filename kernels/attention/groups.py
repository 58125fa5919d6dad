"""Grouped decode as both of its routes see it."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..core.bits import Bits, Operand, rearrange
from .pages import take_pages


class Grouped(NamedTuple):
    """The arguments of `grouped_decode`."""

    q: Bits
    keys: Bits
    values: Bits
    table: jax.Array
    start: jax.Array
    stop: jax.Array
    scale: Any
    steps: tuple[Bits, Bits] | None

    @property
    def page(self) -> int:
        return self.keys.shape[-2]

    @property
    def key_heads(self) -> int:
        return math.prod(self.keys.shape[1:]) // self.page // self.q.shape[2]

    @property
    def value_width(self) -> int:
        return math.prod(self.values.shape[1:]) // self.page // self.key_heads

    def tiles(self, start: jax.Array, stop: jax.Array, size: int) -> jax.Array:
        """How many tiles of `size` keys cover a run, from the beginning of its first page."""
        return jnp.where(start < stop, -((start // self.page * self.page - stop) // size), 0)

    def by_head(self, pool: Bits, ids: jax.Array) -> Operand:
        """The pages `ids` of a pool in any layout, as [Hk, their count * S, width]."""
        heads, size = self.key_heads, len(ids) * self.page

        def move(tile: jax.Array) -> jax.Array:
            if tile.ndim == 3:
                return tile.reshape(size, heads, -1).swapaxes(0, 1)
            return jnp.moveaxis(tile, (1, 0, -2), (0, 1, 2)).reshape(heads, size, -1)

        return rearrange(take_pages(pool, ids), move)
