"""Softmax-weighted sums taken a tile of keys at a time, in float32."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from .products import in_half, matmul
from .programs import for_card

# Stands for the peak of no scores. It is finite so that `exp(-inf - peak)` is 0 and not NaN.
LOWEST = float(jnp.finfo(jnp.float32).min)
_LIFT = 2.0**14  # Weights are at most 1. Times this, small ones do not vanish in float16.


class OnlineSoftmax(NamedTuple):
    """What Q queries have gathered from the keys seen so far."""

    peak: jax.Array  # [Q]: the largest score.
    total: jax.Array  # [Q]: the sum of exp(score - peak).
    weighted: jax.Array  # [Q, C]: the sum of exp(score - peak) * value.

    @classmethod
    def empty(cls, queries: int, width: int) -> Self:
        zeros = jnp.zeros(queries, jnp.float32)
        return cls(zeros + LOWEST, zeros, jnp.zeros((queries, width), jnp.float32))

    def add(self, scores: jax.Array, values: jax.Array, int8_tile: int | None = None) -> Self:
        """Takes in T more keys: scores [Q, T], -inf where hidden, and finite values [T, C].

        With `int8_tile`, which must divide T, values are weighted by probabilities rounded to
        127ths of the largest in each run of that many keys. For bfloat16 values a CPU rounds the
        probabilities to that, as the device does. The denominator is never rounded.
        """
        peak = jnp.maximum(self.peak, scores.max(axis=1))
        weights = jnp.exp(scores - peak[:, None])
        decay = jnp.exp(self.peak - peak)
        total = decay * self.total + weights.sum(axis=1)
        if int8_tile is not None:
            weighted = _int8_sums(scores, peak, values, int8_tile)
        elif for_card() and in_half(values):
            weighted = _two_part_sums(weights, values)
        else:  # The barrier keeps XLA from folding a transpose into the product: 5 times slower.
            weighted = matmul(lax.optimization_barrier(_like(values, weights)), values)
        return type(self)(peak, total, decay[:, None] * self.weighted + weighted)

    def result(self) -> tuple[jax.Array, jax.Array]:
        """Returns the output [Q, C] and log-sum-exp [Q]: 0 and -inf where no key was seen."""
        out = self.weighted / jnp.where(self.total == 0, 1, self.total)[:, None]
        return out, self.peak + jnp.log(self.total)


def _like(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Rounds in a third of `astype`'s time, as no NaN need survive: the denominator carries it."""
    if values.dtype != jnp.bfloat16:
        return weights
    bits = weights.view(jnp.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(jnp.uint16).view(jnp.bfloat16)


def _two_part_sums(weights: jax.Array, values: jax.Array) -> jax.Array:
    """`weights @ values` in half-precision products: of the rounded weights, and of what that lost.

    The first alone would cost a merge of parts its last digit.
    """
    kind, weights = jnp.finfo(values.dtype), _LIFT * weights
    high = lax.reduce_precision(weights, kind.nexp, kind.nmant)
    parts = [x.astype(values.dtype) for x in (high, weights - high)]
    if len(weights) < values.shape[1]:  # Then the values are most of the bytes, so read them once.
        sums = jnp.split(matmul(lax.optimization_barrier(jnp.concatenate(parts)), values), 2)
    else:  # Joining the parts would take one more pass over the scores.
        sums = [matmul(part, values) for part in lax.optimization_barrier(parts)]
    return (sums[0] + sums[1]) / _LIFT


def _int8_sums(scores: jax.Array, peak: jax.Array, values: jax.Array, tile: int) -> jax.Array:
    tiles = scores.reshape(len(scores), -1, tile)
    if values.dtype != jnp.int8:  # Floats can carry each tile's step, and one product is faster.
        levels, steps = _int8_levels(tiles, peak[:, None, None])
        return matmul(lax.optimization_barrier((levels * steps).reshape(scores.shape)), values)
    levels, steps = _int8_levels(tiles.swapaxes(0, 1), peak[:, None])
    levels = lax.optimization_barrier(levels.astype(jnp.int8))
    return sum(list(matmul(levels, values.reshape(len(levels), tile, -1)) * steps))


def _int8_levels(tiles: jax.Array, peak: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each tile's probabilities in whole 127ths of its largest, and what one 127th is worth."""
    tile_peak = tiles.max(axis=2, keepdims=True, initial=LOWEST)
    levels = jnp.round(lax.reduce_precision(127 * jnp.exp(tiles - tile_peak), 5, 10))  # As float16.
    return levels, jnp.exp(tile_peak - peak) / 127
