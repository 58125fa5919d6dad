"""Attention over selected keys, and the scores that select them, as DeepSeek-V3.2 has."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from ..core.bits import Bits, Operand, in_place, narrow, rearrange, rounded, widen
from ..core.products import factor, in_half, matmul
from ..core.programs import jit, per_platform
from ..quant import per_row_int8
from .checks import expect
from .decode import Indices, mla_decode

_PAGE = 128
TILE = 128
"""The channels of an int8 row that share a scale."""


def mla_sparse(
    q: Operand,
    q_rope: Operand,
    kv: Operand,
    kv_rope: Operand,
    block_table: Indices,
    selected: Indices,
    *,
    scale: ArrayLike,
    return_lse: bool = False,
) -> Any:
    """`mla_decode` over an ND cache, where each token attends to a list of keys of its own.

    `selected` is int32 [B, K], or [B, G, K] like `q`: positions within the sequence, in any order.
    Negative entries are padding, and a repeated position counts twice. Time is proportional to the
    keys selected, whatever the length of the sequence. A position beyond the table gives NaN.
    """
    out, lse = _sparse(q, q_rope, in_place(kv), in_place(kv_rope), block_table, selected, scale)
    return (out, lse) if return_lse else out


@partial(jit, xla={})
@per_platform
def _sparse(
    q: Any, q_rope: Any, kv: Any, kv_rope: Any, table: Any, selected: Any, scale: Any
) -> tuple[Any, jax.Array]:
    """The same kernel serves: each token's selected rows are gathered into a small cache."""
    expect("q", q, jnp.floating, ("B", "H", "C"), ("B", "G", "H", "C"))
    expect("kv", kv, jnp.floating, ("N", "S", 1, "C"))
    expect("block_table", table, jnp.integer, (q.shape[0], "M"))
    expect("selected", selected, jnp.integer, (*q.shape[:-2], "K"))
    (blocks, size), count = kv.shape[:2], selected.shape[-1]
    pages = -(-count // _PAGE)
    positions = -jnp.sort(-selected.astype(jnp.int32)).reshape(-1, count)  # Padding goes last.
    positions = jnp.pad(positions, ((0, 0), (0, pages * _PAGE - count)), constant_values=-1)
    owners = jnp.arange(len(positions)) // (len(positions) // len(table))
    rows = [rearrange(x, lambda a: a.reshape(-1, 1, *a.shape[-2:])) for x in (q, q_rope)]

    @jax.checkpoint
    def token(own: Any) -> Any:
        query, query_rope, b, chosen = own
        block = table[b].at[chosen // size].get(mode="fill", fill_value=-1)
        sound = ((chosen < 0) | ((block >= 0) & (block < blocks))).all()

        def gather(pool: jax.Array) -> jax.Array:
            return pool.at[block, chosen % size].get(mode="clip").reshape(pages, _PAGE, 1, -1)

        ids, length = jnp.where(sound, jnp.arange(pages), -1), (chosen >= 0).sum()
        keys, ropes = rearrange(kv, gather), rearrange(kv_rope, gather)
        return mla_decode(
            query, query_rope, keys, ropes, ids[None], length[None], scale=scale, return_lse=True
        )

    out, lse = jax.lax.map(token, (*rows, owners, positions))
    return rearrange(out, lambda array: array.reshape(q.shape)), lse.reshape(q.shape[:-1])


@partial(jit, xla={})
@per_platform
def index_scores(
    q: Bits, weights: Bits, q_scale: Bits | None, keys: Bits, key_scale: Bits | None
) -> jax.Array:
    """The lightning indexer's `[K, Q]`, from `q` [Q, H, D], `weights` [Q, H] and `keys` [K, D].

    With scales, which are shaped like `weights` and `[K, 1]`, both factors of a term are float16.
    """
    half = in_half(q, keys)
    columns = lax.optimization_barrier(factor(q, half).reshape(-1, q.shape[2]).T)
    terms, factors = jnp.maximum(matmul(factor(keys, half), columns), 0), widen(weights)
    if q_scale is not None:
        terms = rounded(terms / 1024, jnp.float16)
        factors = rounded(factors * widen(q_scale), jnp.float16)
    if len(factors) == 1:  # As a product, the sum over heads is several times as fast.
        scores = matmul(lax.optimization_barrier(terms), factors.T)
    else:
        scores = (terms.reshape(-1, *weights.shape) * factors).sum(axis=2)
    return scores if key_scale is None else scores * widen(key_scale)


@jit
def peak_scores(
    q: Bits, q_rope: Bits, kv: Bits, kv_rope: Bits, counts: jax.Array, scale: ArrayLike
) -> jax.Array:
    """[T, H]: the largest score of each `q` [T, H, C] on the first of its own `kv` [T, K, C]."""

    def token(own: Any) -> jax.Array:
        query, query_rope, keys, ropes = map(widen, own[:4])
        scores = scale * (matmul(keys, query.T) + matmul(ropes, query_rope.T))
        return scores.max(axis=0, where=jnp.arange(len(keys))[:, None] < own[4], initial=-jnp.inf)

    return lax.map(token, (q, q_rope, kv, kv_rope, counts))


@partial(jit, static_argnames="dtype")
def dequantise_tiles(codes: Bits, scales: Bits, *, dtype: DTypeLike) -> tuple[Bits]:
    """int8 `codes` [N, C] times a scale [N, tiles] for each run of them."""
    tiles = widen(codes).reshape(*scales.shape, -1) * widen(scales)[..., None]
    return (narrow(tiles.reshape(codes.shape), dtype),)


def quantise_tiles(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The reverse: `x` [N, C] as int8 codes, and a scale for each `TILE` of them or fewer."""
    whole = jnp.pad(x, ((0, 0), (0, -x.shape[1] % TILE)))
    codes, scales = per_row_int8(whole.reshape(len(x), -1, TILE))
    return codes.reshape(whole.shape)[:, : x.shape[1]], scales[..., 0]
