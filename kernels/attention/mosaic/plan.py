"""How the work is cut up.

It is one list of *units*: for each sequence its queries, then its keys in tiles. The list is cut
into equal *parts*, and a thread block takes one part for up to 64 query rows (heads, times tokens).
So a ragged batch, or one long sequence, fills the card as a uniform batch does.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from .hardware import TILE, Hardware

# The axes of the grids. In `shard_map`, an axis of the mesh would hide one that had its name.
PART, ROWS, PAIR, WARPGROUP = "mla.part", "mla.rows", "mla.pair", "mla.warpgroup"
SEQUENCE = "mla.sequence"
_LEAST_SHARE = 3  # Units in a part.


@dataclass(frozen=True)
class Plan:
    """What is known when compiling."""

    hardware: Hardware
    heads: int
    page: int
    rows: int  # In use in each block. The others compute rubbish, which is never stored.
    paired: bool
    parts: int

    def share(self, starts: Any) -> jax.Array:
        """The units in each part. Sequence `b` has those from `starts[b]` to `starts[b + 1]`."""
        units = starts[starts.shape[0] - 1]
        return jnp.maximum(lax.div(units + (self.parts - 1), self.parts), _LEAST_SHARE)

    def piece(self, part: jax.Array, opening: jax.Array) -> jax.Array:
        """Where a part leaves its piece of a cut sequence: it continues one, and opens one."""
        return 2 * part + opening.astype(jnp.int32)


def count_parts(most: int, batch: int) -> int:
    """A few SMs are left idle if that spares a batch of equal lengths needless cuts."""
    near = range(most, int(0.95 * most), -1)
    return next((parts for parts in near if batch % parts == 0 or parts % batch == 0), most)


def first_units(lengths: jax.Array, capacity: int) -> jax.Array:
    """Each sequence's first unit, and then the number of them all.

    A sequence that is longer than the `capacity` of its table gets one tile beyond, to be found.
    """
    units = 1 + pl.cdiv(lengths.max(axis=1).clip(0, capacity + 1), TILE)
    b = jnp.arange(len(lengths) + 1)
    # A running sum, in the form that XLA makes one kernel of.
    return jnp.where(b[:-1] < b[:, None], units, 0).sum(axis=1)
