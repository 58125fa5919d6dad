"""Grouped decode for accelerators, in plain XLA: many tiles at once, whoever they belong to.

All sequences' tiles are one list, so a single long sequence fills the machine as well as a ragged
batch does. Products take half-precision operands and accumulate in float32. Tiles are summed in a
fixed order, so every run gives the same bits.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from ..core.bits import narrow, rearrange, widen
from ..core.products import factor, in_half, matmul
from ..core.softmax import OnlineSoftmax
from .groups import Grouped
from .owners import merged

_TILE = 256
_STEP_BYTES, _MOST_TILES = 640 << 20, 512
"""A large step has a fixed cost, chiefly the host's wait to learn whether there is another, which
this much gathered data makes small."""
_SMALLER = 8
"""Steps this much smaller finish the list, so that a few keys do not cost a whole large one."""
Carry = tuple[jax.Array, OnlineSoftmax]


def attend(p: Grouped) -> tuple[jax.Array, jax.Array]:
    """Returns the float32 output [B, H, Dv] and the log-sum-exp [B, H]."""
    (batch, heads, width), pages = p.q.shape, min(-(-_TILE // p.page), p.table.shape[1])
    size = pages * p.page
    counts = p.tiles(p.start, p.stop, size).astype(jnp.int32)
    ends = jnp.cumsum(counts)

    def step(in_flight: int, carry: Carry) -> Carry:
        done, state = carry
        index = done + jnp.arange(in_flight, dtype=jnp.int32)
        owner = (ends <= index[:, None]).sum(axis=1)  # Past the end of the list it is no sequence.
        b = jnp.minimum(owner, batch - 1)
        first = p.start[b] // p.page + (index - ends[b] + counts[b]) * pages
        parts = jax.vmap(partial(_tile, p, pages))(b, first)
        return done + in_flight, merged(state, parts, owner)

    def unfinished(leave: int, carry: Carry) -> jax.Array:
        return ends[-1] - carry[0] > leave

    # A tile holds its keys and values, and in float32 two copies of its scores and of its sums.
    gathered = size * p.key_heads * (width + p.value_width) * jnp.dtype(p.q.dtype).itemsize
    large = min(max(_STEP_BYTES // (gathered + 8 * heads * (size + p.value_width)), 1), _MOST_TILES)
    large = 1 << large.bit_length() - 1
    small, most = -(-large // _SMALLER), batch * -(-p.table.shape[1] // pages)
    empty = jax.vmap(lambda: OnlineSoftmax.empty(heads, p.value_width), axis_size=batch)()
    carry = jnp.int32(0), empty
    for count, leave in ((large, large // 2), (small, 0)):
        if leave < most:
            each = partial(step, min(count, most))
            carry = lax.while_loop(partial(unfinished, leave), each, carry)
    return jax.vmap(OnlineSoftmax.result)(carry[1])


def _tile(p: Grouped, pages: int, b: jax.Array, first: jax.Array) -> OnlineSoftmax:
    """What the H heads of query `b` gather from `pages` entries of its table, from `first` on."""
    ids = p.table.at[b, first + jnp.arange(pages)].get(mode="clip", wrap_negative_indices=False)
    j = first * p.page + jnp.arange(pages * p.page)
    used = (j >= p.start[b]) & (j < p.stop[b])
    keys, values = p.by_head(p.keys, ids), p.by_head(p.values, ids)
    if p.steps is not None:
        pairs = zip((keys, values), p.steps, strict=True)
        keys, values = (narrow(widen(x) * widen(step), p.q.dtype) for x, step in pairs)
    half = in_half(p.q, keys, values)
    query = factor(rearrange(p.q, lambda x: x[b].reshape(p.key_heads, -1, x.shape[2])), half)
    # Unused values are cleared because a weight of zero would keep a NaN. The barrier keeps XLA
    # from dropping the rounding above.
    k, v = lax.optimization_barrier(
        (factor(keys, half), jnp.where(used[:, None], factor(values, half), 0))
    )

    def head(query: jax.Array, k: jax.Array, v: jax.Array) -> OnlineSoftmax:
        scores = jnp.where(used, p.scale * matmul(query, k, transposed=True), -jnp.inf)
        return OnlineSoftmax.empty(len(query), p.value_width).add(scores, v)

    return OnlineSoftmax(*(x.reshape(-1, *x.shape[2:]) for x in jax.vmap(head)(query, k, v)))
