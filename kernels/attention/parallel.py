"""Paged attention for accelerators, in plain XLA: many tiles at once, whoever they belong to.

Sequences and splits of their keys are one list of tiles, so a single long sequence fills the
machine as well as a ragged batch does. Products take half-precision operands and accumulate in
float32; as on the NPU, probabilities are rounded to half before the second.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from ..core.bits import Bits, Operand, from_bits, widen
from ..core.programs import by_platform
from ..core.softmax import LOWEST, OnlineSoftmax
from .owners import merged
from .paged import Paged, Tiles
from .pages import as_rows, take_pages

_TILE = 512
# Tiles in flight, and so the bound on temporary memory: about 1.2 MiB each at 128 heads. On a CPU
# more than a few only add padding to a small launch, while a GPU needs hundreds to be busy.
_IN_FLIGHT = 4, 256


def attend(p: Paged) -> tuple[Bits, jax.Array]:
    """Returns the output [B, G * H, value width] and the log-sum-exp [B, G * H]."""
    return by_platform(*(partial(_attend, in_flight) for in_flight in _IN_FLIGHT), p)


def _attend(in_flight: int, p: Paged) -> tuple[Bits, jax.Array]:
    batch, rows = p.queries.scale.shape
    unit = math.lcm(p.page, 1 if p.quant is None else p.quant.tile)
    size = unit * -(-min(_TILE, p.table.shape[1] * p.page) // unit)
    tiles, most = Tiles(p, size), batch * -(-p.table.shape[1] * p.page // size)
    in_flight = min(in_flight, most)

    def step(index: jax.Array, state: OnlineSoftmax) -> OnlineSoftmax:
        owner, keys, used, ids = jax.vmap(tiles.__getitem__)(
            index * in_flight + jnp.arange(in_flight)
        )
        part = jax.vmap(lambda *tile: _tile(p, *tile))(owner, keys, used, ids)
        return merged(state, part, owner)

    state = jax.vmap(lambda _: OnlineSoftmax.empty(rows, p.value_width))(jnp.arange(batch))
    state = lax.fori_loop(0, -(-tiles.count // in_flight), step, state)
    out, lse = jax.vmap(OnlineSoftmax.result)(state)
    if p.quant is not None:
        out *= jnp.tile(widen(p.quant.pv_descale), p.tokens)[:, None]
    return p.finished(out, lse)


def _tile(
    p: Paged, b: jax.Array, keys: jax.Array, used: jax.Array, ids: jax.Array
) -> OnlineSoftmax:
    own = p.queries.of(b)
    latents, ropes, values = (
        # Unused rows are cleared because a weight of zero would keep a NaN.
        None
        if pool is None
        else jnp.where(used[:, None], _operand(as_rows(take_pages(pool, ids), p.layout)), 0)
        for pool in p.pools
    )
    assert latents is not None
    scores = _product(_operand(own.q), latents.T)
    if p.quant is not None:
        scores *= jnp.tile(widen(p.quant.qk_descale), p.tokens)[:, None]
    if ropes is not None:
        scores += _product(_operand(own.q_rope), ropes.T)
    scores = p.adjusted(b, own, own.scale[:, None] * scores, keys)
    scores = jnp.where(used, p.masked(b, scores, keys), -jnp.inf)
    values = (latents if values is None else values)[:, : p.value_width]
    if p.quant is not None:  # Its tiles have weights of their own, which half would round.
        empty = OnlineSoftmax.empty(len(scores), p.value_width)
        return empty.add(scores, widen(values), p.quant.tile)
    peak = scores.max(axis=1, initial=LOWEST)
    weights = jnp.exp(scores - peak[:, None])
    return OnlineSoftmax(peak, weights.sum(axis=1), _product(weights.astype(values.dtype), values))


def _operand(x: Operand) -> jax.Array:
    """The values of `x` as floats of their own width; bfloat16 holds every int8 exactly."""
    array = from_bits(x)
    return array.astype(jnp.bfloat16) if array.dtype == jnp.int8 else array


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    if a.dtype != b.dtype:
        a, b = widen(a), widen(b)
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.matmul(a, b, precision=precision, preferred_element_type=jnp.float32)
