"""Gradients of attention, recomputed tile by tile from the saved log-sum-exp.

With the output's cotangent `g`, let `c = g_lse - g . out` for each query. The sum over a tile of
`exp(score - lse) * (g . value + c)`, with `lse` and `c` held constant, has the same gradient as
that tile's share of the loss. So JAX differentiates one tile at a time, score function included,
and no matrix of all scores ever exists.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from ..core.bits import rearrange, widen
from ..core.products import matmul
from ..core.programs import for_card, per_platform
from .dense import Dense
from .paged import Paged, Queries, Tiles
from .pages import as_rows, take_pages
from .parallel_prefill import tile_sizes

_TILE = 256
_COPIES = 4  # About how many more arrays like its scores a step holds than a forward one does.
_Problem = TypeVar("_Problem")


def with_gradient(
    forward: Callable[[_Problem], Any], backward: Callable[..., _Problem]
) -> Callable[[_Problem], Any]:
    """`backward(problem, lse, g, c)` gives float32 gradients in the shape of the problem."""

    def save(problem: _Problem) -> Any:
        results = forward(problem)
        return results, (problem, results)

    def restore(saved: Any, cotangents: Any) -> tuple[Any]:
        (problem, (out, lse)), (g, g_lse) = saved, cotangents
        g = widen(g) if isinstance(out, jax.Array) else jnp.zeros(out.shape, jnp.float32)
        blind = lse == -jnp.inf
        c = jnp.where(blind, 0, g_lse - (g * widen(out)).sum(axis=-1))
        totals = backward(problem, jnp.where(blind, 0, lse), g, c)
        return (
            jax.tree.map(lambda x, d: d.astype(x.dtype) if _is_float(x) else None, problem, totals),
        )

    function = jax.custom_vjp(forward)
    function.defvjp(save, restore)
    return function


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.floating)


def _zeros(tree: Any) -> Any:
    """Float32 accumulators, and a placeholder for each leaf that has no gradient."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape if _is_float(x) else (), jnp.float32), tree)


def _add(totals: Any, parts: Any, where: Any = ...) -> Any:
    def add(total: jax.Array, part: Any) -> jax.Array:
        return total.at[where].add(part, mode="drop") if _is_float(part) else total

    return jax.tree.map(add, totals, parts)


def _gradient(function: Callable[..., jax.Array], *arguments: Any) -> Any:
    wide = jax.tree.map(lambda x: x.astype(jnp.float32) if _is_float(x) else x, arguments)
    return jax.grad(lambda both: function(*both), allow_int=True)(wide)


def _share(scores: Any, values: Any, lse: Any, g: Any, c: Any) -> jax.Array:
    return (jnp.exp(scores - lse[:, None]) * (matmul(g, values.T) + c[:, None])).sum()


def of_paged(p: Paged, lse: jax.Array, g: jax.Array, c: jax.Array) -> Paged:
    if p.quant is not None:
        raise ValueError("Int8 attention has no gradient. Differentiate the unquantised form.")
    tiles = Tiles(p, -(-_TILE // p.page) * p.page)

    def step(index: jax.Array, totals: Any) -> Any:
        b, keys, used, ids = tiles[index]

        def share(own: Queries, pages: Any, score_fn: Any) -> jax.Array:
            def rows(x: Any) -> Any:
                return x if x is None else jnp.where(used[:, None], widen(as_rows(x, p.layout)), 0)

            latents, ropes, values = map(rows, pages)
            scores = matmul(widen(own.q), latents.T)
            if ropes is not None:
                scores += matmul(widen(own.q_rope), ropes.T)
            scores = replace(p, score_fn=score_fn).adjusted(
                b, own, own.scale[:, None] * scores, keys
            )
            values = (latents if values is None else values)[:, : p.value_width]
            return _share(p.masked(b, scores, keys), values, lse[b], g[b], c[b])

        pages = tuple(pool if pool is None else take_pages(pool, ids) for pool in p.pools)
        parts = _gradient(share, p.queries.of(b), pages, p.score_fn)
        return tuple(map(_add, totals, parts, (b, ids, ...)))

    zeros = _zeros(p)
    totals = lax.fori_loop(0, tiles.count, step, (zeros.queries, zeros.pools, zeros.score_fn))
    return replace(zeros, queries=totals[0], pools=totals[1], score_fn=totals[2])


@per_platform
def of_dense(p: Dense, lse: jax.Array, g: jax.Array, c: jax.Array) -> Dense:
    """A step takes one head on a CPU, and all of them on an accelerator."""
    (tokens, heads), rows, together = lse.shape, p.values.shape[0], for_card()
    size, key_size = min(_TILE, tokens), min(_TILE, rows)
    if together:
        size, key_size = tile_sizes(tokens, rows, _COPIES * heads)
    tiles = -(-tokens // size)

    def query_tile(index: jax.Array, totals: Dense) -> Dense:
        head, t = index // tiles, index % tiles * size + jnp.arange(size)
        low, high = p.starts[t], jnp.where(t < tokens, p.stops[t], 0)
        first = low.min(where=low < high, initial=rows)

        def key_tile(step: jax.Array, totals: Dense) -> Dense:
            j = first + step * key_size + jnp.arange(key_size)
            seen = (j >= low[:, None]) & (j < high[:, None])
            operands = [*p.queries, *p.keys, p.values]
            count = len(p.queries)
            places = [
                (t if n < count else j, ... if together else head // (heads // x.shape[1]))
                for n, x in enumerate(operands)
            ]
            pieces = [
                rearrange(x, lambda array, at=at: array[at])  # type: ignore[misc]
                for x, at in zip(operands, places, strict=True)
            ]
            bias = p.bias
            if bias is not None:  # Only the cells that the tile reads, lest each step touch all.
                cells = bias.row[t][:, None], j - bias.first_key[t][:, None]
                exists = (cells[0] >= 0) & (cells[0] < bias.values.shape[0])
                exists &= (cells[1] >= 0) & (cells[1] < bias.values.shape[1])
                read = bias.factor, rearrange(bias.values, lambda array: array[cells])

            def share(head: Any, pieces: Any, scale: Any, added: Any, score_fn: Any) -> jax.Array:
                query = jnp.where(
                    seen.any(1)[:, None], jnp.hstack([*map(widen, pieces[:count])]), 0
                )
                *parts, value = (
                    jnp.where(seen.any(0)[:, None], widen(x), 0) for x in pieces[count:]
                )
                scores = scale * matmul(query, jnp.hstack(parts).T)
                if added is not None:
                    scores += jnp.where(exists, widen(added[0]) * widen(added[1]), 0)
                scores = p._replace(bias=None, score_fn=score_fn).adjusted(scores, head, t, j)
                return _share(
                    jnp.where(seen, scores, -jnp.inf), value, *(x[t, head] for x in (lse, g, c))
                )

            def shares(pieces: Any, *rest: Any) -> jax.Array:
                each = [jnp.repeat(widen(x), heads // x.shape[1], axis=1) for x in pieces]
                over_heads = jax.vmap(lambda h, own: share(h, own, *rest), in_axes=(0, 1))
                return over_heads(jnp.arange(heads), each).sum()

            loss = shares if together else partial(share, head)
            parts = _gradient(loss, pieces, p.scale, None if bias is None else read, p.score_fn)
            sums = [*map(_add, [*totals.queries, *totals.keys, totals.values], parts[0], places)]
            if totals.bias is not None:
                factor = _add(totals.bias.factor, parts[2][0])
                values = _add(totals.bias.values, parts[2][1], cells)
                totals = totals._replace(bias=totals.bias._replace(factor=factor, values=values))
            return totals._replace(
                queries=sums[:count],
                keys=sums[count:-1],
                values=sums[-1],
                scale=totals.scale + parts[1],
                score_fn=_add(totals.score_fn, parts[3]),
            )

        return lax.fori_loop(0, -((first - high.max()) // key_size), key_tile, totals)

    return lax.fori_loop(0, tiles if together else heads * tiles, query_tile, _zeros(p))
