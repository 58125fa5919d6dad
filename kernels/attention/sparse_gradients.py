"""Gradients where each query uses a few rows of the keys. Values are float32.

`slots` [Q, K] lists each query's rows, with -1 for none. Only the first `count` queries run, one at
a time, so the work is proportional to what they list. Each function returns the gradients of its
`queries`, which have a row for each query, and of its `keys`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..core.products import matmul
from ..core.programs import jit

Arrays = Sequence[jax.Array]


def _summed(
    loss: Callable[..., jax.Array],
    queries: Arrays,
    keys: Arrays,
    slots: jax.Array,
    g: jax.Array,
    count: jax.Array,
) -> Any:
    def step(t: jax.Array, totals: Any) -> Any:
        used = slots[t] >= 0
        at = jnp.where(used, slots[t], len(keys[0]))
        rows = [x.at[at].get(mode="fill", fill_value=0) for x in keys]
        own, shared = jax.grad(loss, (0, 1))([x[t] for x in queries], rows, used, g[t])
        return (
            [total.at[t].set(x) for total, x in zip(totals[0], own, strict=True)],
            [total.at[at].add(x, mode="drop") for total, x in zip(totals[1], shared, strict=True)],
        )

    return lax.fori_loop(0, count, step, jax.tree.map(jnp.zeros_like, ([*queries], [*keys])))


@partial(jit, xla={})
def of_attention(
    queries: Arrays, keys: Arrays, slots: Any, g: Any, count: Any, scale: jax.Array
) -> Any:
    """`queries` are q and its rotary part [Q, H, width], and `keys` k, its rotary part and v."""

    def loss(own: Arrays, rows: Arrays, used: jax.Array, g: jax.Array) -> jax.Array:
        scores = scale * (matmul(own[0], rows[0].T) + matmul(own[1], rows[1].T))
        return (jax.nn.softmax(scores, where=used) * matmul(g, rows[2].T)).sum()

    return _summed(loss, queries, keys, slots, g, count)


@partial(jit, xla={})
def of_index_scores(queries: Arrays, keys: Arrays, slots: Any, g: Any, count: Any) -> Any:
    """`queries` are q [Q, H, D] and the weights [Q, H]. `g` [Q, K] counts only beside a slot."""

    def loss(own: Arrays, rows: Arrays, used: jax.Array, g: jax.Array) -> jax.Array:
        scores = (jax.nn.relu(matmul(rows[0], own[0].T)) * own[1]).sum(axis=1)
        return jnp.where(used, scores * jnp.where(used, g, 0), 0).sum()

    return _summed(loss, queries, keys, slots, g, count)
