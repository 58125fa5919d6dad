"""Attention over dense keys. A CPU loops over heads, tiles of queries, and the keys they see."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ..core.bits import Bits, Operand, as_bits, from_bits, narrow, rearrange, widen
from ..core.products import factor, in_half, matmul
from ..core.programs import WIDE_VECTORS, by_platform, jit
from ..core.softmax import OnlineSoftmax
from . import gradients, parallel_prefill
from .checks import expect
from .decode import Indices, as_pytree
from .dense import Dense, DenseBias, next_key
from .paged import ScoreFn

# A tile of scores is then 256 KiB, which fits a core's second-level cache. On causal prompts of
# 2048 tokens, halving either side is about 10% slower, as each product repacks its operands for
# less arithmetic, and so is doubling it, as more is computed above the diagonal.
# Repacking weighs more beside bfloat16 products, which therefore take twice the queries.
_QUERY_TILE, _KEY_TILE = 256, 256
Results = tuple[jax.Array, jax.Array]


def mla_prefill(
    q: Operand,
    q_rope: Operand | None,
    k: Operand,
    k_rope: Operand | None,
    v: Operand,
    *,
    scale: ArrayLike,
    causal: bool = False,
    start: Indices | None = None,
    stop: Indices | None = None,
    bias: DenseBias | None = None,
    return_lse: bool = False,
    score_fn: ScoreFn | None = None,
) -> Any:
    """Attends each query to one run of keys, which are already expanded per head.

    The runs describe packed batches, cached prefixes and sliding windows alike. Scores, softmax and
    sums are float32. Time depends on the keys that are seen, memory is linear in length, and new
    runs or a new scale compile nothing. The same holds for reverse-mode gradients.

    Args:
        q: [T, H, D].
        q_rope: [T, H, R], or None if there is no rotary part.
        k: [N, Hk, D]. Hk divides H, and head `h` uses key head `h // (H / Hk)`.
        k_rope: [N, Hk, R], or [N, 1, R] if all heads share it, or None.
        v: [N, Hk, Dv].
        scale: multiplies the scores.
        causal: whether query `t` also sees no key after row `t + N - T`.
        start, stop: int32 [T]. Query `t` sees the rows `start[t] <= j < stop[t]` that exist. The
            defaults are 0 and N.
        bias: added to the scaled scores.
        return_lse: whether to return the log-sum-exp of the scores too.
        score_fn: as in `mla_decode`; `query` is `t + N - T` and `key` a row of `k`.

    Returns:
        [T, H, Dv] in the dtype of `q`, and as `Bits` if that is. With `return_lse`, the pair of it
        and float32 [T, H]. A query that sees no key gets 0 and -inf. A row of keys or values may
        hold anything without harm to queries that do not see it; those that see a value that is
        not finite get NaN throughout that head.

    Raises:
        ValueError: the shapes or dtypes do not fit together.
    """
    if (q_rope is None) != (k_rope is None):
        raise ValueError("q_rope and k_rope: got only one. Pass both or neither.")
    queries, keys = ([x for x in parts if x is not None] for parts in ((q, q_rope), (k, k_rope)))
    given = Dense(queries, keys, v, scale, start, stop, bias, as_pytree(score_fn))
    out, lse = _prefill(given, causal=causal)
    return (out, lse) if return_lse else out


@partial(jit, xla=WIDE_VECTORS, static_argnames="causal")
def _prefill(p: Dense, *, causal: bool) -> tuple[jax.Array | Bits, jax.Array]:
    _check(p)
    tokens, rows = p.queries[0].shape[0], p.values.shape[0]
    ends = jnp.full(tokens, rows, jnp.int32)
    if causal:
        ends += jnp.arange(1 - tokens, 1, dtype=jnp.int32)
    starts = jnp.zeros_like(ends) if p.starts is None else p.starts.astype(jnp.int32).clip(0)
    stops = ends if p.stops is None else jnp.minimum(p.stops.astype(jnp.int32), ends)
    problem = p._replace(scale=widen(p.scale), starts=starts, stops=stops)
    return gradients.with_gradient(_forward, gradients.of_dense)(problem)


def _forward(p: Dense) -> tuple[jax.Array | Bits, jax.Array]:
    out, lse = by_platform(_attend, parallel_prefill.attend, p)
    return out if isinstance(p.queries[0], Bits) else from_bits(out), lse


def _attend(p: Dense) -> tuple[Bits, jax.Array]:
    q, starts, stops = p.queries[0], p.starts, p.stops
    (tokens, heads, _), (rows, _, width) = q.shape, p.values.shape
    # The loops slice and update bits, lest XLA convert a whole bfloat16 array at every step.
    queries, keys, values = [*map(as_bits, p.queries)], [*map(as_bits, p.keys)], as_bits(p.values)
    if p.bias is not None:
        p = p._replace(bias=p.bias._replace(values=as_bits(p.bias.values)))
    half = in_half(*queries, *keys)
    size, key_size = min(_QUERY_TILE << half, tokens), min(_KEY_TILE, rows)
    tiles = -(-tokens // size)

    def read(parts: list[Bits], head: jax.Array) -> jax.Array:
        """Returns what `head` uses of each part, side by side in float32."""

        def cut(x: jax.Array) -> jax.Array:
            return lax.dynamic_index_in_dim(x, head // (heads // x.shape[1]), 1, keepdims=False)

        return jnp.hstack([widen(rearrange(part, cut)) for part in parts])

    def rows_of(x: Operand, first: jax.Array, count: int) -> jax.Array:
        return factor(rearrange(x, lambda a: lax.dynamic_slice_in_dim(a, first, count)), half)

    def one_head(head: jax.Array, results: Results) -> Results:
        key, value = read(keys, head), read([values], head)
        # A weight of zero would keep a NaN in a value and pass it to queries that do not see it.
        # Moved into the key, it reaches only the scores, where the mask below removes it.
        finite = jnp.isfinite(value).all(axis=1, keepdims=True)
        parts = read(queries, head), jnp.where(finite, key, jnp.nan), jnp.where(finite, value, 0)
        # Values stay float32: rounded weights would cost a merge of parts its last digit.
        held: list[Operand] = [
            *(narrow(x, jnp.bfloat16) if half else x for x in parts[:2]),
            parts[2],
        ]
        return lax.fori_loop(jnp.int32(0), jnp.int32(tiles), partial(tile, head, held), results)

    def tile(head: jax.Array, held: list[Operand], index: jax.Array, results: Results) -> Results:
        top = jnp.minimum(index * size, tokens - size)  # The last tile overlaps.
        own = partial(lax.dynamic_slice_in_dim, start_index=top, slice_size=size)
        low, high = own(starts), own(stops)
        query = rows_of(held[0], top, size)

        def step(carry: tuple[jax.Array, OnlineSoftmax]) -> tuple[jax.Array, OnlineSoftmax]:
            position, softmax = carry
            first = jnp.minimum(position, rows - key_size)  # Rows before `position` are masked.
            j = first + jnp.arange(key_size, dtype=jnp.int32)
            key, value = (rows_of(x, first, key_size) for x in held[1:])
            scores = p.scale * matmul(query, key, transposed=True)
            scores = p.adjusted(scores, head, top + jnp.arange(size), j)
            # Masking every tile is as fast as branching round those that need none.
            seen = (j >= jnp.maximum(low, position)[:, None]) & (j < high[:, None])
            scores = jnp.where(seen, scores, -jnp.inf)
            return next_key(low, high, first + key_size, rows), softmax.add(scores, value)

        carry = next_key(low, high, 0, rows), OnlineSoftmax.empty(size, width)
        out, lse = lax.while_loop(lambda carry: carry[0] < rows, step, carry)[1].result()
        bits = narrow(out, q.dtype).array[:, None]
        return (
            lax.dynamic_update_slice(results[0], bits, (top, head, jnp.int32(0))),
            lax.dynamic_update_slice(results[1], lse[:, None], (top, head)),
        )

    out = jnp.zeros((tokens, heads, width), queries[0].array.dtype)
    lse = jnp.full((tokens, heads), -jnp.inf, jnp.float32)
    out, lse = lax.fori_loop(jnp.int32(0), jnp.int32(heads), one_head, (out, lse))
    return Bits(out, q.dtype), lse


def _check(p: Dense) -> None:
    """Raises ValueError unless these are arguments that `mla_prefill` can take together."""
    q, k, bias = p.queries[0], p.keys[0], p.bias
    expect("q", q, jnp.floating, ("T", "H", "D"))
    tokens, heads, width = q.shape
    expect("k", k, jnp.floating, ("N", "Hk", width))
    rows, key_heads, _ = k.shape
    if heads % key_heads:
        raise ValueError(f"k: expected a number of heads that divides {heads}, got {key_heads}.")
    expect("v", p.values, jnp.floating, (rows, key_heads, "Dv"))
    for q_rope, k_rope in zip(p.queries[1:], p.keys[1:], strict=True):
        expect("q_rope", q_rope, jnp.floating, (tokens, heads, "R"))
        rope = q_rope.shape[2]
        expect("k_rope", k_rope, jnp.floating, (rows, key_heads, rope), (rows, 1, rope))
    expect("scale", p.scale, jnp.number, ())
    indices = {"start": p.starts, "stop": p.stops}
    if bias is not None:
        expect("bias.values", bias.values, jnp.floating, ("rows", "columns"))
        expect("bias.factor", bias.factor, jnp.number, ())
        indices |= {"bias.row": bias.row, "bias.first_key": bias.first_key}
    for name, index in indices.items():
        if index is not None:
            expect(name, index, jnp.integer, (tokens,))
