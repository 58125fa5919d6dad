"""Attention over rows that are listed one by one, from several pools, under one softmax."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ..core.bits import Bits, narrow, rearrange
from ..core.products import factor, in_half, matmul
from ..core.programs import IN_TURN, WIDE_VECTORS, jit, per_platform
from ..core.softmax import LOWEST, OnlineSoftmax

_UNDIVIDED = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
"""Callers keep every core busy, so dealing a step's small loops to other threads only costs."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Listed:
    """What each of N groups of G tokens reads of one pool.

    Attributes:
        keys: [..., D], whose rows are counted through all leading axes.
        values: a pool like `keys`, or None if those are the values too.
        rows: int32 [N, K]. A group's tokens share its list, whose unseen end may hold anything.
        first, stop: int32 [N, G]. A token sees the entries `first <= j < stop` of the list.
        tiles: how many entries a step takes, from most to fewest. A size is used as long as it
            wastes less than one tile of the last. With none, one step takes all K, and every
            group must see some.
    """

    keys: Bits
    values: Bits | None
    rows: Any
    first: Any
    stop: Any
    tiles: tuple[int, ...] = field(metadata={"static": True})


@partial(jit, xla=WIDE_VECTORS | IN_TURN | _UNDIVIDED)
@per_platform
def attend_listed(
    q: Bits, parts: Sequence[Listed], sinks: Any, scale: ArrayLike, groups: ArrayLike | None
) -> tuple[Bits, jax.Array]:
    """Attends the first `groups` of `q` [N, G, H, D] to all that `parts` list for them.

    `sinks` is float32 [H]: one more logit for each head, which is not scaled and whose value is 0.
    It may be -inf. Time follows the entries in use. Returns the output, like `q`, and the float32
    log-sum-exp [N, G, H]. A token with no key gets 0 and its sinks. Without `groups`, all N are
    taken side by side, which suits an accelerator.
    """
    _, tokens, heads, width = q.shape
    half = in_half(q, *(part.keys for part in parts))
    peak = jnp.tile(jnp.maximum(sinks, LOWEST), tokens)
    empty = OnlineSoftmax.empty(tokens * heads, width)
    start = empty._replace(peak=peak, total=jnp.exp(jnp.tile(sinks, tokens) - peak))

    def step(part: Listed, n: Any, query: jax.Array, tile: int, _: Any, carry: Any) -> Any:
        at, softmax = carry
        j = at + jnp.arange(tile)
        # The last row in use fills the tile, since a weight of zero would keep another's NaN.
        rows = part.rows.at[n, jnp.minimum(j, part.stop[n].max() - 1)].get(mode="clip")
        keys = factor(_take(part.keys, rows), half)
        values = keys if part.values is None else factor(_take(part.values, rows), half)
        scores = lax.optimization_barrier(matmul(query, keys, transposed=True))
        seen = (j >= part.first[n][:, None]) & (j < part.stop[n][:, None])
        scores = jnp.where(jnp.repeat(seen, heads, axis=0), scale * scores, -jnp.inf)
        return at + tile, softmax.add(lax.optimization_barrier(scores), values)

    def group(n: Any) -> tuple[jax.Array, jax.Array]:
        query, softmax = factor(rearrange(q, lambda x: x[n].reshape(-1, width)), half), start
        for part in parts:
            at = jnp.int32(0)
            if not part.tiles:
                _, softmax = step(part, n, query, part.rows.shape[1], 0, (at, softmax))
            for tile in part.tiles:
                end = part.stop[n].max() + part.tiles[-1] - 1
                each = partial(step, part, n, query, tile)
                at, softmax = lax.fori_loop(0, (end - at) // tile, each, (at, softmax))
        out, lse = softmax.result()
        return narrow(out, q.dtype).array.reshape(q.shape[1:]), lse.reshape(tokens, heads)

    def store(n: Any, results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        out, lse = group(n)
        return results[0].at[n].set(out), results[1].at[n].set(lse)

    if groups is None:
        out, lse = jax.vmap(group)(jnp.arange(q.shape[0]))
    else:
        blank = jnp.zeros_like(q.array), jnp.zeros(q.shape[:-1], jnp.float32)
        out, lse = lax.fori_loop(0, groups, store, blank)
    return Bits(out, q.dtype), lse


def _take(pool: Bits, rows: jax.Array) -> Bits:
    """The pool is indexed as it is, because XLA may copy one that is reshaped."""
    at = jnp.unravel_index(rows, pool.shape[:-1])
    return Bits(pool.array.at[at].get(mode="clip"), pool.dtype)
