"""Filters over logits. XLA sorts slowly on a CPU, so thresholds are found a bit at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def _ordered(x: jax.Array) -> jax.Array:
    """uint32 keys that compare as the float32 values do."""
    bits = lax.bitcast_convert_type(jnp.where(x == 0, 0, x), jnp.uint32)
    return jnp.where(x < 0, ~bits, bits | jnp.uint32(1 << 31))


def _largest(holds: Callable[[jax.Array], jax.Array], rows: int) -> jax.Array:
    """For each row, the largest key [rows, 1] that `holds`, which is true up to some key."""

    def step(index: jax.Array, key: jax.Array) -> jax.Array:
        raised = key | (jnp.uint32(1 << 31) >> index.astype(jnp.uint32))
        return jnp.where(holds(raised), raised, key)

    return lax.fori_loop(0, 32, step, jnp.zeros((rows, 1), jnp.uint32))


def _top_k(x: jax.Array, k: jax.Array) -> jax.Array:
    keys = _ordered(x)
    kth = _largest(lambda key: (keys >= key).sum(-1, keepdims=True) >= jnp.maximum(k, 1), len(x))
    return jnp.where(keys < kth, -jnp.inf, x)


def _top_p(x: jax.Array, p: jax.Array) -> jax.Array:
    keys, weights = _ordered(x), jax.nn.softmax(x)

    def below(key: jax.Array) -> jax.Array:
        return jnp.where(keys < key, weights, 0).sum(-1, keepdims=True)

    top = keys.max(-1, keepdims=True)
    edge = jnp.minimum(_largest(lambda key: below(key) <= 1 - p, len(x)), top)
    # Entries tied at the edge go in the order of their positions, and the last always stays.
    rank = jnp.cumsum(keys == edge, axis=-1)
    goes = (below(edge) + rank * weights <= 1 - p) & (rank < rank[:, -1:])
    return jnp.where((keys < edge) | (keys == edge) & goes, -jnp.inf, x)


def top_k_top_p(logits: jax.Array, p: jax.Array | None, k: jax.Array | None) -> jax.Array:
    """`logits` [N, V] with -inf for what top-k, and then top-p, rejects. `p` and `k` are [N]."""
    kept = logits if k is None else _top_k(logits, k[:, None])
    return kept if p is None else _top_p(kept, p[:, None])
