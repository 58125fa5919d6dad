"""Multi-latent attention over a paged cache: a loop over sequences, and within it over tiles."""

import math
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from .bits import Bits, Operand, as_bits, in_place, narrow, rearrange, widen
from .checks import check_decode, expect
from .pages import Layout, page_size, read_pages
from .shares import in_shares
from .softmax import OnlineSoftmax, matmul

__all__ = ["Int8", "mla_decode"]

# Keys per step. A step has a fixed cost (waking threads, repacking the queries, rescaling the
# sums) that 512 keys amortise at 16 heads as at 128; larger tiles gain nothing, and 2048 lose 10%
# as they outgrow the cache. The smaller one finishes a sequence without computing much that is
# masked. Each size is one more loop to compile, about 0.3 s, and a third gained nothing.
_TILES = (512, 128)

Indices = jax.Array | np.ndarray


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8:
    """How to attend when `q` and `kv` are int8. The rotary parts are never quantised.

    Attributes:
        qk_descale: float32 [H], multiplies each head's `q . kv`.
        pv_descale: float32 [H], multiplies each head's output.
        tile: probabilities are rounded to 127ths of the largest in each run of this many keys.
    """

    qk_descale: Any
    pv_descale: Any
    tile: int = field(metadata={"static": True})


def mla_decode(
    q: Operand,
    q_rope: Operand | None,
    kv: Operand,
    kv_rope: Operand | None,
    block_table: Indices,
    lengths: Indices,
    *,
    scale: ArrayLike,
    return_lse: bool = False,
    layout: Layout = "nd",
    bias: Operand | None = None,
    bias_start: Indices | None = None,
    quant: Int8 | None = None,
    first_key: Indices | None = None,
    values: Operand | None = None,
    value_width: int | None = None,
) -> Any:
    """Attends new tokens to cached latents, which are both keys and values.

    Scores, softmax and sums are float32. Time depends on the keys in use, not on the size of the
    pool or of the table, and new lengths or a new scale compile nothing. Inside your own `jit`,
    pass a bfloat16 cache as `Bits`, or XLA's CPU back end will copy it. Outside `jit` on a CPU,
    a large batch runs as concurrent shares, and the call returns when all have finished.

    Args:
        q: [B, H, C], with the key up-projection folded in; or [B, G, H, C] for G tokens per
            sequence, which share the work of loading keys.
        q_rope: the same shape with a last dimension R. None if `kv_rope` is.
        kv: N pages of S latents. Rows that no token of a sequence sees may hold anything.
        kv_rope: the rotary keys, page for page. None for a fused pool, whose rows, like those of
            `q`, hold both parts.
        block_table: int32 [B, M], each sequence's pages in order. Unused entries may hold anything.
        lengths: int32 [B] or [B, G], how many keys each token sees, counted from the first.
        scale: multiplies the scores. One number, or `q.shape[:-1]` for each token and head.
        return_lse: whether to return the log-sum-exp of the scores too.
        layout: "nd" for caches [N, S, 1, width], "nz" for [N, width / c, S, c].
        bias: [B, W] or [B, G, W], added for all heads to the scaled scores of W consecutive keys.
            It may hold -inf.
        bias_start: int32 [B], the first of those keys. The default is 0.
        quant: the descales and tile, if `q` and `kv` are int8.
        first_key: int32 [B] or [B, G], like `q`. Keys before it are hidden, as in a sliding window.
        values: a pool like `kv`, if the values are not the keys.
        value_width: how many leading channels are values, and so in the output. The default is C.

    Returns:
        The output, in the shape of `q` and the dtype of `q_rope` (without one, of `q`), and as
        `Bits` if that is. With `return_lse`, the pair of it and float32 `q.shape[:-1]`. A token
        that sees no key gets 0 and -inf. A sequence that is longer than its table, or uses a page
        outside the pool, gets NaN.

    Raises:
        ValueError: the shapes or dtypes do not fit together.
    """
    arrays = q, q_rope, in_place(kv), None if kv_rope is None else in_place(kv_rope), block_table
    extras = bias, bias_start, quant, first_key, None if values is None else in_place(values)
    out, lse = in_shares(
        lambda seen: _decode(*arrays, seen, scale, *extras, layout=layout, value_width=value_width),
        lengths,
        rows=math.prod(q.shape[1:-1]),
    )
    return (out, lse) if return_lse else out


@partial(jax.jit, static_argnames=("layout", "value_width"))
def _decode(
    q: Operand,
    q_rope: Operand | None,
    kv: Operand,
    kv_rope: Operand | None,
    table: jax.Array,
    lengths: jax.Array,
    scale: jax.Array,
    bias: Operand | None,
    bias_start: jax.Array | None,
    quant: Int8 | None,
    first_key: jax.Array | None,
    values: Operand | None,
    *,
    layout: Layout,
    value_width: int | None,
) -> tuple[jax.Array | Bits, jax.Array]:
    check_decode(q, q_rope, kv, kv_rope, table, lengths, scale, bias, bias_start, quant, layout)
    if first_key is not None:
        expect("first_key", first_key, jnp.integer, q.shape[:-2])
    if values is not None:
        expect("values", values, jnp.floating if quant is None else jnp.int8, kv.shape)
        values = as_bits(values)
    batch, *_, heads, width = q.shape
    if value_width is not None and not 0 < value_width <= width:
        raise ValueError(f"value_width: expected 1 to {width}, got {value_width}.")
    width, like = value_width or width, q if q_rope is None else q_rope
    tokens = math.prod(q.shape[1:-2])
    lengths = jnp.broadcast_to(lengths.reshape(batch, -1), (batch, tokens)).astype(jnp.int32)
    starts = jnp.zeros(batch, jnp.int32) if bias_start is None else bias_start
    # The loops slice and update bits, lest XLA convert a whole bfloat16 array at every step.
    queries = as_bits(q), as_bits(like)
    kv, kv_rope = _pool(kv), None if kv_rope is None else _pool(kv_rope)
    biases = None if bias is None else as_bits(bias)

    def rows(x: Bits, b: jax.Array) -> jax.Array:
        return widen(rearrange(x, lambda array: array[b].reshape(-1, x.shape[-1])))

    def sequence(b: jax.Array, results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        window = None if biases is None else (rows(biases, b), starts[b])
        latent, rope = (rows(x, b) for x in queries)
        factor = rows(as_bits(scale), b).ravel() if scale.shape else widen(scale)
        first = None if first_key is None else first_key[b].reshape(tokens).astype(jnp.int32)
        pools = kv, kv_rope, values
        out, lse = _attend(
            latent, rope, pools, table[b], first, lengths[b], factor, window, quant, layout
        )
        out = out[:, :width]  # A few spare sums cost less than cutting every tile of keys.
        return results[0].at[b].set(narrow(out, like.dtype).array), results[1].at[b].set(lse)

    out = jnp.zeros((batch, tokens * heads, width), queries[1].array.dtype)
    lse = jnp.full((batch, tokens * heads), -jnp.inf, jnp.float32)
    # Empty sequences, such as pad a batch to a compiled size, are never visited.
    used = (lengths > 0).any(axis=1)
    order = jnp.argsort(~used)
    out, lse = lax.fori_loop(0, used.sum(), lambda i, both: sequence(order[i], both), (out, lse))
    out, lse = out.reshape(*q.shape[:-1], width), lse.reshape(q.shape[:-1])
    if isinstance(like, Bits):
        return Bits(out, like.dtype), lse
    return lax.bitcast_convert_type(out, like.dtype), lse


def _pool(pool: Operand) -> Operand:
    return as_bits(pool) if pool.dtype == jnp.bfloat16 else pool


def _attend(
    q: jax.Array,
    q_rope: jax.Array,
    pools: tuple[Operand, Operand | None, Operand | None],
    pages: jax.Array,
    first: jax.Array | None,
    lengths: jax.Array,
    scale: jax.Array,
    bias: tuple[jax.Array, jax.Array] | None,
    quant: Int8 | None,
    layout: Layout,
) -> tuple[jax.Array, jax.Array]:
    """Attends one sequence: float32 queries [G * H, width], `pages` [M] and key bounds [G]."""
    kv, kv_rope, values = pools
    tokens, heads, page = len(lengths), len(q) // len(lengths), page_size(kv, layout)
    length = lengths.max()
    page_count = (length - 1) // page + 1
    stray = (jnp.arange(len(pages)) < page_count) & ((pages < 0) | (pages >= kv.shape[0]))
    sound = (page_count <= len(pages)) & ~stray.any()
    length = jnp.where(sound, length, 0)
    low = 0 if first is None else first.min(where=first < lengths, initial=length).clip(0)
    # Keys are the tall left side of the first product, so only the queries need repacking: twice
    # as fast at 16 heads. The barriers keep XLA from folding the transposes back into it.
    columns, rope_columns = lax.optimization_barrier((q.T, q_rope.T))

    def step(size: int, carry: tuple[jax.Array, OnlineSoftmax]) -> tuple[jax.Array, OnlineSoftmax]:
        start, softmax = carry
        keys = start + jnp.arange(size, dtype=jnp.int32)
        ids = jnp.take(pages, start // page + jnp.arange(size // page), mode="clip")
        # Unused latents are cleared because a weight of zero would keep a NaN.
        used = keys < length if first is None else (keys >= low) & (keys < length)
        latents = jnp.where(used[:, None], read_pages(kv, ids, layout), 0)
        rotary = 0.0 if kv_rope is None else matmul(read_pages(kv_rope, ids, layout), rope_columns)
        content, rotary = lax.optimization_barrier((matmul(latents, columns), rotary))
        if quant is not None:
            content *= jnp.tile(widen(quant.qk_descale), tokens)
        scores = (scale * (content + rotary)).T
        if bias is not None:
            scores += jnp.repeat(_window(*bias, keys), heads, axis=0)
        # Only the last tiles need a mask. The branch also ends XLA's fusion here: fused with the
        # transpose, the exponential is not vectorised and takes a fifth of the time at 16 heads.
        scores = lax.cond(
            start + size > lengths.min(),
            lambda s: jnp.where(keys < jnp.repeat(lengths, heads)[:, None], s, -jnp.inf),
            lambda s: s,
            scores,
        )
        if first is not None:
            scores = jnp.where(keys >= jnp.repeat(first, heads)[:, None], scores, -jnp.inf)
        if values is not None:
            latents = jnp.where(used[:, None], read_pages(values, ids, layout), 0)
        return start + size, softmax.add(scores, latents, None if quant is None else quant.tile)

    def unfinished(leave: int, carry: tuple[jax.Array, OnlineSoftmax]) -> jax.Array:
        return length - carry[0] > leave

    unit = math.lcm(page, 1 if quant is None else quant.tile)
    carry = jnp.int32(low // unit * unit), OnlineSoftmax.empty(*q.shape)
    for size, leave in _tile_plan(unit, capacity=len(pages) * page):
        carry = lax.while_loop(partial(unfinished, leave), partial(step, size), carry)
    out, lse = carry[1].result()
    if quant is not None:
        out *= jnp.tile(widen(quant.pv_descale), tokens)[:, None]
    return jnp.where(sound, out, jnp.nan), jnp.where(sound, lse, jnp.nan)


def _tile_plan(unit: int, capacity: int) -> list[tuple[int, int]]:
    """Returns tile sizes, multiples of `unit`, each with how many keys it leaves to smaller ones.

    A size is used as long as it would waste less than one tile of the next size. Sizes that no
    sequence of `capacity` keys can reach are left out.
    """
    sizes = sorted({math.ceil(size / unit) * unit for size in _TILES}, reverse=True)
    plan = [(size, size - smaller) for size, smaller in pairwise(sizes)]
    return [(size, leave) for size, leave in plan if leave < capacity] + [(sizes[-1], 0)]


def _window(bias: jax.Array, first: jax.Array, keys: jax.Array) -> jax.Array:
    """Returns [G, T]: the columns of `bias` [G, W], which begins at key `first`, or 0 outside."""
    column = keys - first
    inside = (column >= 0) & (column < bias.shape[1])
    return jnp.where(inside, jnp.take(bias, column, axis=1, mode="clip"), 0)
