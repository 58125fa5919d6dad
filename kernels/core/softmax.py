"""Softmax-weighted sums taken a tile of keys at a time, in float32."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from .products import matmul

# Stands for the peak of no scores. It is finite so that `exp(-inf - peak)` is 0 and not NaN.
LOWEST = float(jnp.finfo(jnp.float32).min)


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
        127ths of the largest in each run of that many keys. For half-precision values they
        are rounded to that, as the device rounds them. The denominator is never rounded.
        """
        peak = jnp.maximum(self.peak, scores.max(axis=1))
        weights = jnp.exp(scores - peak[:, None])
        decay = jnp.exp(self.peak - peak)
        total = decay * self.total + weights.sum(axis=1)
        if int8_tile is not None:
            weighted = _int8_sums(scores, peak, values, int8_tile)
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
        return weights.astype(values.dtype) if values.dtype == jnp.float16 else weights
    bits = weights.view(jnp.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(jnp.uint16).view(jnp.bfloat16)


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
    levels = jnp.round((127 * jnp.exp(tiles - tile_peak)).astype(jnp.float16).astype(jnp.float32))
    return levels, jnp.exp(tile_peak - peak) / 127
