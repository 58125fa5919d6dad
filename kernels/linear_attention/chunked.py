"""The gated delta rule over a sequence, as matrix products on a chunk of tokens at a time.

Within a chunk, what each token writes to the state depends linearly on what the earlier ones wrote.
So the writes solve one triangular system, and the state is read and updated once for the chunk.

Both the decays between tokens and that system's inverse are built by doubling: from blocks of one
token, neighbours are joined until one block is the chunk. Decays are only ever multiplied, never
divided, so none overflows however strong it is.
"""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..attention.checks import expect
from ..core.bits import Operand, widen
from ..core.programs import IN_TURN, WIDE_VECTORS, by_platform, jit
from .step import check_tokens

XLA_OPTIONS = IN_TURN | WIDE_VECTORS
CHUNK = 32
"""On a CPU, 16 and 64 tokens are slower."""
_HALVES = [1 << level for level in range(CHUNK.bit_length() - 1)]
_product = partial(jnp.einsum, precision="highest")


@partial(jit, xla=XLA_OPTIONS)
def delta_rule(
    q: Operand,
    k: Operand,
    v: Operand,
    g: Operand,
    beta: Operand,
    state: Operand | None = None,
    *,
    scale: float | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Gives what `delta_rule_step` does for each token of one sequence in turn.

    Time and memory are linear in the tokens. `jax.vmap` makes a batch of it.

    q, k: [T, Hk, K]. Value head h uses query and key head `h // (H / Hk)`.
    v, beta: [T, H, V] and [T, H].
    g: the logarithm of each token's own decay: [T, H], or [T, H, K] for each key channel apart.
    state: [H, V, K]; zeros by default.
    scale: by default `K ** -0.5`.
    Returns the output [T, H, V] in v's dtype, and the last state. That and all sums are float32.
    """
    shape = check_tokens("T", q, k, v, g, beta)
    state = jnp.zeros(shape) if state is None else state
    expect("state", state, jnp.floating, shape)
    (tokens, key_heads, depth), (heads, width, _) = q.shape, shape

    def chunks(x: Operand, count: int) -> jax.Array:
        """[chunks, Hk, heads that share a key, CHUNK, channels]. Added tokens change nothing."""
        rows = widen(x).reshape(tokens, count, -1)
        rows = jnp.pad(rows, ((0, -tokens % CHUNK), (0, 0), (0, 0)))
        return jnp.moveaxis(
            rows.reshape(-1, CHUNK, key_heads, count // key_heads, rows.shape[2]), 1, 3
        )

    inputs = *(chunks(x, key_heads) for x in (q, k)), *(chunks(x, heads) for x in (v, g, beta))
    last, out = lax.scan(_chunk, widen(state).reshape(key_heads, -1, width, depth), inputs)
    out = jnp.moveaxis(out, 3, 1).reshape(-1, heads, width)[:tokens]
    return (out * (depth**-0.5 if scale is None else scale)).astype(v.dtype), last.reshape(shape)


def _chunk(state: jax.Array, tokens: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    q, k, v, g, beta = tokens
    *levels, (since, until) = _decays(jnp.exp(g))
    scores, overlaps = _pairs(q, k, levels), _pairs(k, k, levels)
    scores += np.eye(CHUNK) * (q * k).sum(-1, keepdims=True)
    held = _product("...tk,...vk->...tv", k * since, state)
    writes = by_platform(_solve, partial(_solve, refine=True), beta * overlaps, beta * (v - held))
    out = _product("...tk,...vk->...tv", q * since, state)
    out += _product("...ts,...sv->...tv", scores, writes)
    return state * since[..., -1:, :] + _product("...tv,...tk->...vk", writes, k * until), out


def _joined(half: int) -> np.ndarray:
    """[CHUNK, CHUNK]: the pairs of a later and an earlier token that blocks of `half` bring."""
    block = np.arange(CHUNK) // half
    return (block[:, None] % 2 == 1) & (block[:, None] - 1 == block)


def _decays(own: jax.Array) -> Iterator[tuple[jax.Array, jax.Array]]:
    """For blocks of 1, 2, 4, ... tokens: the decay since a block began, and until it ends."""
    since, until = own, jnp.ones_like(own)
    for half in _HALVES:
        yield since, until
        ends = since.reshape(*own.shape[:-2], -1, 2, half, own.shape[-1])[..., -1:, :]
        neighbour = jnp.flip(ends, -3).repeat(half, -2).reshape(own.shape)
        is_later = (np.arange(CHUNK) // half % 2 == 1)[:, None]
        since, until = (
            since * jnp.where(is_later, neighbour, 1),
            until * jnp.where(is_later, 1, neighbour),
        )
    yield since, until


def _pairs(x: jax.Array, k: jax.Array, levels: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
    """Each row of x times each earlier key, as that has decayed by then."""
    dot = partial(_product, "...tk,...sk->...ts")
    total = jnp.zeros(())
    if levels[0][0].shape[-1] == 1:  # One decay for all channels comes out of the product.
        for half, (since, until) in zip(_HALVES, levels, strict=True):
            total = jnp.where(_joined(half), since * until.mT, total)
        return total * dot(x, k)
    for half, (since, until) in zip(_HALVES, levels, strict=True):
        total = jnp.where(_joined(half), dot(x * since, k * until), total)
    return total


def _solve(lower: jax.Array, right: jax.Array, refine: bool = False) -> jax.Array:
    """The `x` for which `x + lower @ x` is `right`.

    Where keys are alike, refining it once leaves a fifth of the error. Only a CPU feels that cost.
    """
    times, inverse = partial(_product, "...ts,...sv->...tv"), _inverse(lower)
    x = times(inverse, right)
    return x + times(inverse, right - x - times(lower, x)) if refine else x


def _inverse(lower: jax.Array) -> jax.Array:
    """The inverse of the identity plus a strictly lower triangle.

    Its power series would take as many products, but cancels badly when keys are alike.
    """
    dot = partial(_product, "...ij,...jk->...ik")
    inverse = jnp.eye(CHUNK) - jnp.where(_joined(1), lower, 0)
    for half in _HALVES[1:]:
        inverse -= dot(dot(inverse, jnp.where(_joined(half), lower, 0)), inverse)
    return inverse
