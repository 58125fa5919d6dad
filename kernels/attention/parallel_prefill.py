"""Attention over dense keys for accelerators, in plain XLA: large tiles, of all heads at once.

Products take half-precision operands and accumulate in float32. No operand is ever copied whole.
Nothing is scattered, so every run gives the same bits.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from ..core.bits import Bits, Operand, from_bits, narrow, rearrange
from ..core.products import factor, in_half, matmul
from ..core.softmax import OnlineSoftmax
from .dense import Dense, next_key

# XLA writes each score to memory and reads it back, so time follows the scores that are computed.
# A step also has a fixed cost, chiefly the host's wait to learn whether there is another. Smaller
# tiles pay that more often, and larger ones compute more that is masked.
_QUERY_TILE, _KEY_TILE = 1024, 1024
_MOST_SCORES = 1 << 26  # In one step: 256 MiB, and as much again for their weights.
_ALIGNMENT = 64
Results = tuple[jax.Array, jax.Array]
Reader = Callable[[jax.Array, int], Operand]


def tile_sizes(tokens: int, rows: int, heads: int) -> tuple[int, int]:
    """The queries and keys of a step. Tiles are evened out, since the last overlaps the others."""
    size, key_size = _QUERY_TILE, _KEY_TILE
    while heads * size * key_size > _MOST_SCORES and max(size, key_size) > _ALIGNMENT:
        size, key_size = (size // 2, key_size) if size >= key_size else (size, key_size // 2)

    def even(count: int, most: int) -> int:
        tiles = -(-count // most)
        return min(-(-count // (tiles * _ALIGNMENT)) * _ALIGNMENT, count)

    return even(tokens, size), even(rows, key_size)


def attend(p: Dense) -> tuple[Bits, jax.Array]:
    """Returns the output [T, H, Dv] and the log-sum-exp [T, H]."""
    (tokens, heads, _), (rows, key_heads, width) = p.queries[0].shape, p.values.shape
    dtype, (size, key_size) = p.queries[0].dtype, tile_sizes(tokens, rows, heads)
    half, half_values = in_half(*p.queries, *p.keys), in_half(p.queries[0], p.values)
    queries, keys, values = [*map(_reader, p.queries)], [*map(_reader, p.keys)], _reader(p.values)
    finite = jnp.isfinite(from_bits(p.values)).all(axis=2).T[..., None]

    def joined(parts: list[Reader], first: jax.Array, count: int) -> jax.Array:
        """Rows of the plain and rotary parts side by side, so that one product takes both."""
        plain, *rotary = (factor(read(first, count), half) for read in parts)
        shared = (jnp.broadcast_to(x, (len(plain), *x.shape[1:])) for x in rotary)
        return jnp.concatenate([plain, *shared], axis=2)

    def tile(index: jax.Array, results: Results) -> Results:
        top = jnp.minimum(index * size, tokens - size)
        low, high = (lax.dynamic_slice_in_dim(x, top, size) for x in (p.starts, p.stops))
        query = joined(queries, top, size)
        query = query.reshape(key_heads, -1, query.shape[2])

        def step(carry: tuple[jax.Array, OnlineSoftmax]) -> tuple[jax.Array, OnlineSoftmax]:
            position, softmax = carry
            first = jnp.minimum(position, rows - key_size)  # Rows before `position` are masked.
            j = first + jnp.arange(key_size, dtype=jnp.int32)
            # A weight of zero would keep a NaN in a value and pass it to queries that do not see
            # it. Moved into the key, it reaches only the scores, where the mask below removes it.
            sound = lax.dynamic_slice_in_dim(finite, first, key_size, axis=1)
            key = jnp.where(sound, joined(keys, first, key_size), jnp.nan)
            value = jnp.where(sound, factor(values(first, key_size), half_values), 0)
            # The barrier keeps these moves out of the products, which would repeat them.
            key, value = lax.optimization_barrier((key, value))
            scores = p.scale * jax.vmap(partial(matmul, transposed=True))(query, key)
            adjusted = jax.vmap(partial(p.adjusted, t=top + jnp.arange(size), keys=j))
            scores = adjusted(scores.reshape(heads, size, key_size), jnp.arange(heads))
            seen = (j >= jnp.maximum(low, position)[:, None]) & (j < high[:, None])
            scores = jnp.where(seen, scores, -jnp.inf).reshape(key_heads, -1, key_size)
            softmax = jax.vmap(OnlineSoftmax.add)(softmax, scores, value)
            return next_key(low, high, first + key_size, rows), softmax

        empty = jax.vmap(lambda own: OnlineSoftmax.empty(len(own), width))(query)
        carry = next_key(low, high, 0, rows), empty
        _, softmax = lax.while_loop(lambda carry: carry[0] < rows, step, carry)
        out, lse = jax.vmap(OnlineSoftmax.result)(softmax)
        bits = narrow(out, dtype).array.reshape(heads, size, width).swapaxes(0, 1)
        return (
            lax.dynamic_update_slice_in_dim(results[0], bits.reshape(size, -1), top, 0),
            lax.dynamic_update_slice_in_dim(results[1], lse.reshape(heads, size).T, top, 0),
        )

    out = narrow(jnp.zeros((tokens, heads * width), dtype), dtype).array
    blank = out, jnp.zeros((tokens, heads), jnp.float32)
    out, lse = lax.fori_loop(jnp.int32(0), jnp.int32(-(-tokens // size)), tile, blank)
    return Bits(out.reshape(tokens, heads, width), dtype), lse


def _reader(x: Operand) -> Reader:
    """Reads `count` rows of `x` [N, H, D], from `first` on, as [H, count, D].

    The loops hold `x`, and the output too, with heads and channels as one axis. Otherwise XLA
    transposes all of it beforehand, into a copy.
    """
    flat = rearrange(x, lambda array: array.reshape(len(array), -1))

    def read(first: jax.Array, count: int) -> Operand:
        rows = rearrange(flat, lambda array: lax.dynamic_slice_in_dim(array, first, count))
        return rearrange(rows, lambda array: array.reshape(count, *x.shape[1:]).swapaxes(0, 1))

    return read
