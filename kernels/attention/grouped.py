"""Decode over paged keys and values, whose heads each serve a group of query heads."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ..core.bits import Bits, rounded, widen
from ..core.products import matmul
from ..core.programs import by_platform, jit
from ..core.softmax import OnlineSoftmax
from . import parallel_grouped
from .groups import Grouped

_TILE = 256


@jit
def grouped_decode(
    q: Bits,
    keys: Bits,
    values: Bits,
    table: jax.Array,
    start: jax.Array,
    stop: jax.Array,
    scale: ArrayLike,
    steps: tuple[Bits, Bits] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Attends query `b` to the keys `start[b] <= j < stop[b]` of the pages `table[b]`.

    q: [B, H, D]. keys: [P, S, Hk * D], [P, Hk, S, D] or NZ [P, Hk, D / c, S, c]. values: the same,
    with Dv. steps: for int8 pools, [Hk, 1, D] and [Hk, 1, Dv], which multiply their codes; those
    products are rounded to q's dtype. Time follows the keys in use.
    Returns float32 [B, H, Dv] and the log-sum-exp [B, H]: 0 and -inf where there is no key.
    """
    given = Grouped(q, keys, values, table, start, stop, scale, steps)
    out, lse = by_platform(_attend, parallel_grouped.attend, given)
    return out, lse


def _attend(p: Grouped) -> tuple[jax.Array, jax.Array]:
    """For a CPU: a loop over sequences, and within it over tiles."""
    q, keys, values, table, start, stop, scale, steps = p
    (batch, heads, width), page, key_heads = q.shape, p.page, p.key_heads
    pages = -(-_TILE // page)
    group, value_width, size = heads // key_heads, p.value_width, pages * page

    def read(pool: Bits, own: Bits | None, ids: jax.Array) -> jax.Array:
        tile = widen(p.by_head(pool, ids))
        return tile if own is None else rounded(tile * widen(own), q.dtype)

    def sequence(b: jax.Array, results: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        # Keys are the tall left side of the first product. The barriers keep XLA from folding the
        # transposes into it, which is more than twice as slow.
        query = widen(Bits(q.array[b], q.dtype)).reshape(key_heads, group, width)
        columns = lax.optimization_barrier(query.swapaxes(1, 2))

        def step(index: jax.Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
            first = start[b] // page + index * pages
            ids = jnp.take(table[b], first + jnp.arange(pages), mode="clip")
            j = first * page + jnp.arange(size)
            used = (j >= start[b]) & (j < stop[b])
            k, v = (
                read(*pair, ids) for pair in zip((keys, values), steps or (None, None), strict=True)
            )
            # Unused values are cleared because a weight of zero would keep a NaN.
            k, v = lax.optimization_barrier((k, jnp.where(used[:, None], v, 0)))
            scores = lax.optimization_barrier(matmul(k, columns)).swapaxes(1, 2)
            scores = lax.optimization_barrier(jnp.where(used, scale * scores, -jnp.inf))
            return jax.vmap(OnlineSoftmax.add)(softmax, scores, v)

        tiles = p.tiles(start[b], stop[b], size)
        empty = jax.vmap(lambda: OnlineSoftmax.empty(group, value_width), axis_size=key_heads)()
        found = jax.vmap(OnlineSoftmax.result)(lax.fori_loop(0, tiles, step, empty))
        return tuple(
            x.at[b].set(y.reshape(x.shape[1:])) for x, y in zip(results, found, strict=True)
        )

    blank = tuple(jnp.zeros((batch, heads, *rest), jnp.float32) for rest in ([value_width], []))
    out, lse = lax.fori_loop(0, batch, sequence, blank)
    return out, lse
