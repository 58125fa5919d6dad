"""Dense attention as the kernel and its gradient see it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ..core.bits import rearrange, widen
from ..core.programs import for_card


class DenseBias(NamedTuple):
    """Query `t` adds `factor * values[row[t], j - first_key[t]]` for key `j`, where that exists.

    Attributes:
        values: [rows, columns], shared by all heads. Only a tile at a time is widened.
        row, first_key: int32 [T].
        factor: the product is float32, and infinite where that overflows.
    """

    values: Any
    row: Any
    first_key: Any
    factor: Any = 1.0


class Dense(NamedTuple):
    """The arguments of `mla_prefill`. It fills in their defaults for the kernel."""

    queries: list[Any]  # The plain part, then any rotary one.
    keys: list[Any]
    values: Any
    scale: Any
    starts: Any
    stops: Any
    bias: DenseBias | None
    score_fn: Any

    def adjusted(
        self, scores: jax.Array, head: jax.Array, t: jax.Array, keys: jax.Array
    ) -> jax.Array:
        """Adds the bias to scaled `scores` of queries `t`, then applies the score function."""
        if self.bias is not None:
            scores = _add_bias(scores, self.bias, self.bias.row[t], self.bias.first_key[t], keys)
        if self.score_fn is None:
            return scores
        query = t[:, None] + self.values.shape[0] - len(self.starts)
        return jnp.broadcast_to(self.score_fn(scores, head, query, keys[None]), scores.shape)


def next_key(low: jax.Array, high: jax.Array, done: ArrayLike, rows: int) -> jax.Array:
    """The first row from `done` on that lies in one of the runs `low <= j < high`, or `rows`."""
    candidates = jnp.maximum(low, done)
    return candidates.min(where=candidates < high, initial=rows)


def _add_bias(
    scores: jax.Array, bias: DenseBias, row: jax.Array, first_key: jax.Array, keys: jax.Array
) -> jax.Array:
    """Adds to `scores` [Q, K] for consecutive `keys`."""
    height, width = bias.values.shape
    has_row = (row >= 0) & (row < height)

    def added() -> jax.Array:
        column = keys - first_key[:, None]
        exists = has_row[:, None] & (column >= 0) & (column < width)
        values = rearrange(bias.values, lambda x: x.at[row[:, None], column].get(mode="clip"))
        return jnp.where(exists, widen(bias.factor) * widen(values), 0)

    if for_card():  # A branch would wait for the host. The barrier lets all heads share one gather.
        return scores + lax.optimization_barrier(added())
    # A tile that the bias misses gathers none.
    overlaps = has_row & (first_key <= keys[-1]) & (first_key + width > keys[0])
    return lax.cond(overlaps.any(), lambda scores: scores + added(), lambda scores: scores, scores)
