"""Paged attention for a CPU: a loop over sequences, and within it over tiles."""

import math
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..core.bits import Bits, as_bits, from_bits, narrow, rearrange, widen
from ..core.products import factor, has_bfloat16, in_half, matmul
from ..core.programs import for_card
from ..core.softmax import OnlineSoftmax
from .paged import Paged, Queries
from .pages import Layout, as_rows, take_pages

# Keys per step. A step has a fixed cost (waking threads, repacking the queries, rescaling the
# sums) that 512 keys amortise at 16 heads as at 128; larger tiles gain nothing, and 2048 lose 10%
# as they outgrow the cache. The smaller one finishes a sequence without computing much that is
# masked. Each size is one more loop to compile, about 0.3 s, and a third gained nothing.
_TILES = (512, 128)
_MANY_ROWS, _FEW_PAGES = 32, 8


def attend(p: Paged) -> tuple[Bits, jax.Array]:
    """Returns the output [B, G * H, value width] and the log-sum-exp [B, G * H]."""
    # The loops slice and update bits, lest XLA convert a whole bfloat16 array at every step.
    queries, pools = (
        [as_bits(x) if x is not None and x.dtype == jnp.bfloat16 else x for x in operands]
        for operands in (p.queries, p.pools)
    )
    p = replace(p, queries=Queries(*queries), pools=(pools[0], pools[1], pools[2]))
    dtype, shape = jnp.dtype(p.out_dtype), p.queries.scale.shape

    def sequence(b: jax.Array, results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        out, lse = _sequence(p, b)
        out = out[:, : p.value_width]  # A few spare sums cost less than cutting every tile of keys.
        return results[0].at[b].set(narrow(out, dtype).array), results[1].at[b].set(lse)

    out = jnp.zeros((*shape, p.value_width), f"uint{8 * dtype.itemsize}")
    lse = jnp.full(shape, -jnp.inf, jnp.float32)
    # Empty sequences, such as pad a batch to a compiled size, are never visited.
    used = (p.lengths > 0).any(axis=1)
    order = jnp.argsort(~used)
    out, lse = lax.fori_loop(0, used.sum(), lambda i, both: sequence(order[i], both), (out, lse))
    return Bits(out, p.out_dtype), lse


def _sequence(p: Paged, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    (kv, kv_rope, values), quant, own = p.pools, p.quant, p.queries.of(b)
    pages, (low, length), shortest = p.table[b], p.span(b), p.lengths[b].min()
    # Every CPU with bfloat16 products has int8 ones too.
    whole = in_half(own.q, kv, values) if quant is None else for_card() or has_bfloat16()
    plain = whole, in_half(own.q_rope, kv_rope)
    tall = not whole or own.q.shape[0] < _MANY_ROWS
    # With few heads or in float32, keys are the tall left side of the first product, so only the
    # queries need repacking: twice as fast at 16 heads. The barriers keep XLA from folding the
    # transposes back into it.
    queries = [factor(x, plain[part]) for part, x in enumerate(own[:2]) if x is not None]
    queries = lax.optimization_barrier([x.T for x in queries] if tall else queries)

    def read(pool: Any, ids: jax.Array, used: jax.Array, part: int = 0) -> jax.Array:
        if quant is not None and not whole:  # Int8 widens fastest in one pass with its gather.
            return jnp.where(used[:, None], widen(as_rows(take_pages(pool, ids), p.layout)), 0)
        return factor(rearrange(pool, lambda array: _rows(array, ids, used, p.layout)), plain[part])

    def score(keys: jax.Array, part: int) -> jax.Array:
        return matmul(keys, queries[part]) if tall else matmul(queries[part], keys, transposed=True)

    def by_query(factors: jax.Array) -> jax.Array:
        return factors if tall else factors[:, None]

    def step(size: int, carry: tuple[jax.Array, OnlineSoftmax]) -> tuple[jax.Array, OnlineSoftmax]:
        start, softmax = carry
        keys = start + jnp.arange(size, dtype=jnp.int32)
        ids = jnp.take(pages, start // p.page + jnp.arange(size // p.page), mode="clip")
        used = keys < length if p.first is None else (keys >= low) & (keys < length)
        latents = read(kv, ids, used)
        rotary = 0.0 if kv_rope is None else score(read(kv_rope, ids, used, 1), 1)
        content, rotary = lax.optimization_barrier((score(latents, 0), rotary))
        if quant is not None:
            content *= by_query(jnp.tile(widen(quant.qk_descale), p.tokens))
        scores = by_query(own.scale) * (content + rotary)
        scores = p.adjusted(b, own, scores.T if tall else scores, keys)
        # Only the last tiles need a mask. The branch also ends XLA's fusion here: fused with the
        # transpose, the exponential is not vectorised and takes a fifth of the time at 16 heads.
        edge = (start + size > shortest) | (p.first is not None and start < p.first[b].max())
        scores = lax.cond(edge, lambda s: p.masked(b, s, keys), lambda s: s, scores)
        if values is not None:
            latents = read(values, ids, used)
        return start + size, softmax.add(scores, latents, None if quant is None else quant.tile)

    def unfinished(leave: int, carry: tuple[jax.Array, OnlineSoftmax]) -> jax.Array:
        return length - carry[0] > leave

    unit = math.lcm(p.page, 1 if quant is None else quant.tile)
    carry = jnp.int32(low // unit * unit), OnlineSoftmax.empty(*own.q.shape)
    for size, leave in _tile_plan(unit, capacity=len(pages) * p.page):
        carry = lax.while_loop(partial(unfinished, leave), partial(step, size), carry)
    out, lse = carry[1].result()
    if quant is not None:
        out *= jnp.tile(widen(quant.pv_descale), p.tokens)[:, None]
    return jnp.where(p.sound(b), out, jnp.nan), jnp.where(p.sound(b), lse, jnp.nan)


def _rows(pool: jax.Array, ids: jax.Array, used: jax.Array, layout: Layout) -> jax.Array:
    """The pages `ids` as [keys, C]. Unused rows are cleared: a weight of zero would keep a NaN.

    Slices and concatenation copy faster than gathers do.
    """
    if len(ids) > _FEW_PAGES:
        return jnp.where(used[:, None], from_bits(as_rows(take_pages(pool, ids), layout)), 0)
    pages = [lax.dynamic_index_in_dim(pool, id, keepdims=False) for id in ids]
    if layout == "nd":
        return jnp.where(used[:, None], jnp.concatenate(pages).reshape(len(used), -1), 0)
    # Only in this order does XLA move a strip's row as one vector.
    masks = used.reshape(len(ids), -1, 1)
    turned = [jnp.where(*each, 0).swapaxes(0, 1) for each in zip(masks, pages, strict=True)]
    return lax.optimization_barrier(jnp.concatenate(turned)).reshape(len(used), -1)


def _tile_plan(unit: int, capacity: int) -> list[tuple[int, int]]:
    """Returns tile sizes, multiples of `unit`, each with how many keys it leaves to smaller ones.

    A size is used as long as it would waste less than one tile of the next size. Sizes that no
    sequence of `capacity` keys can reach are left out.
    """
    sizes = sorted({math.ceil(size / unit) * unit for size in _TILES}, reverse=True)
    plan = [(size, size - smaller) for size, smaller in pairwise(sizes)]
    return [(size, leave) for size, leave in plan if leave < capacity] + [(sizes[-1], 0)]
