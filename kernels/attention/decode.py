"""Multi-latent attention over a paged cache."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..core.bits import Bits, Operand, from_bits, in_place, narrow, rearrange, widen
from ..core.programs import IN_TURN, WIDE_VECTORS, jit, make_room
from ..core.shares import in_shares, joined_on_device, spans
from ..core.threads import in_threads
from . import backends, gradients
from .checks import check_decode
from .merge import merge_attention
from .paged import Int8, Paged, Queries, ScoreFn
from .pages import Layout

Indices = jax.Array | np.ndarray


def as_pytree(function: ScoreFn | None) -> Any:
    if function is None or isinstance(function, jax.tree_util.Partial):
        return function
    return jax.tree_util.Partial(function)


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
    score_fn: ScoreFn | None = None,
    backend: str | None = None,
) -> Any:
    """Attends new tokens to cached latents, which are both keys and values.

    Scores, softmax and sums are float32. A CPU with bfloat16 products rounds the softmax weights
    for bfloat16 values, as the device does. Time depends on the keys in use, not on the size of the
    pool or of the table, and new lengths or a new scale compile nothing. Inside your own `jit`,
    pass a bfloat16 cache as `Bits`, or XLA's CPU back end will copy it. Outside `jit` on a CPU, a
    large batch or a long sequence runs as concurrent shares, and the call returns when all have
    finished.

    Reverse-mode gradients reach every float argument, in memory that does not grow with the keys.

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
        score_fn: `(scores, head, query, key) -> scores`, applied after the bias; -inf hides a key.
            `query` is a token's length less one. Each new function compiles, so give it its
            numbers through `jax.tree_util.Partial`, which also makes them differentiable.
        backend: "loop" suits a CPU, "pallas" a Hopper GPU and "xla" any accelerator; by default
            JAX's default device decides. "pallas-interpret" runs that kernel on a CPU. What it
            lacks goes to "xla".

    Returns:
        The output, in the shape of `q` and the dtype of `q_rope` (without one, of `q`), and as
        `Bits` if that is. With `return_lse`, the pair of it and float32 `q.shape[:-1]`. A token
        that sees no key gets 0 and -inf. A sequence that is longer than its table, or uses a page
        outside the pool, gets NaN.

    Raises:
        ValueError: the shapes or dtypes do not fit together.
    """
    pools: Any = tuple(None if pool is None else in_place(pool) for pool in (kv, kv_rope, values))
    extras = first_key, bias_start, quant, as_pytree(score_fn)
    simple = bias is None and all(x is None for x in extras)
    plain = simple and layout == "nd" and values is None and value_width is None
    backend = backends.choose(backend, [q, q_rope, kv, kv_rope], plain and not np.ndim(scale))
    queries = Queries(q, q_rope, scale, bias)
    given = Paged(queries, pools, block_table, lengths, *extras, layout, value_width)
    program = _decode_one if q.shape[:1] == (1,) else _decode_many
    make_room(program, kv.shape)

    def kernel(seen: Indices, **changes: Any) -> Any:
        own = given if seen is lengths else replace(given, lengths=seen, **changes)
        return program(own, backend)

    def span(edge: tuple[int, int]) -> Any:
        first = np.full(q.shape[:-2], edge[0], np.int32)
        return kernel(np.minimum(lengths, edge[1]), first=first, unrounded=True)

    rows = math.prod(q.shape[1:-1])
    if backend == "loop" and simple and (edges := spans(lengths, rows)):
        out, lse = _merged(in_threads(span, edges), given.like)
    elif backend == "loop":
        out, lse = in_shares(kernel, lengths, rows, joined_on_device)
    else:
        out, lse = kernel(lengths)
    return (out, lse) if return_lse else out


@jit
def _merged(parts: list[Any], like: Operand) -> tuple[Any, jax.Array]:
    """Joins float32 results over runs of keys, and rounds once."""
    outs, lses = jnp.stack([widen(out) for out, _ in parts]), jnp.stack([lse for _, lse in parts])
    merged, lse = merge_attention(outs, lses)
    out = narrow(widen(merged), like.dtype)
    return out if isinstance(like, Bits) else from_bits(out), lse


def _decode(given: Paged, backend: str) -> tuple[Any, jax.Array]:
    check_decode(given)
    q, q_rope, scale, bias = given.queries
    batch, tokens = q.shape[0], math.prod(q.shape[1:-2])

    def rows(x: Operand | None) -> Any:
        return x if x is None else rearrange(x, lambda a: a.reshape(batch, -1, a.shape[-1]))

    def per_token(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x.reshape(batch, -1), (batch, tokens)).astype(jnp.int32)

    scales = jnp.broadcast_to(widen(scale), q.shape[:-1]).reshape(batch, -1)
    problem = replace(
        given,
        queries=Queries(rows(q), rows(q_rope), scales, rows(bias)),
        lengths=per_token(given.lengths),
        first=None if given.first is None else per_token(given.first),
        bias_start=jnp.zeros(batch, jnp.int32) if given.bias_start is None else given.bias_start,
        value_width=given.value_width or q.shape[-1],
    )

    def forward(problem: Paged) -> tuple[Any, jax.Array]:
        out, lse = backends.attend(problem, backend)
        return out if isinstance(problem.like, Bits) else from_bits(out), lse

    out, lse = gradients.with_gradient(forward, gradients.of_paged)(problem)
    return rearrange(out, lambda array: array.reshape(*q.shape[:-1], -1)), lse.reshape(q.shape[:-1])


_decode_many, _decode_one = (
    jit(_decode, xla, static_argnames="backend") for xla in (WIDE_VECTORS, WIDE_VECTORS | IN_TURN)
)
