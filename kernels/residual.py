"""Residual connections that a model learns to mix. Axis 0 counts tokens; arithmetic is float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from .core.bits import Bits, narrow, rounded, widen
from .core.programs import jit
from .norm import unit_norm

_HF32_BITS = 0xFFFFE000
"""What the device's fast float32 product keeps of a weight."""


def _total(x: jax.Array, axis: int) -> jax.Array:
    """Sums a short axis term by term, so that the terms need not be stored."""
    return functools.reduce(jnp.add, jnp.unstack(x, axis=axis))


def _sinkhorn(logits: jax.Array, iterations: int, eps: ArrayLike) -> jax.Array:
    """Brings a square matrix close to one whose rows and columns all sum to 1."""

    def balanced(x: jax.Array, axis: int) -> jax.Array:
        return x / (x.sum(axis=axis, keepdims=True) + eps)

    first = balanced(jax.nn.softmax(logits) + eps, 0)
    return lax.fori_loop(1, iterations, lambda _, x: balanced(balanced(x, 1), 0), first)


def hc_pre(
    x: jax.Array,
    weight: Bits,
    scale: jax.Array,
    base: jax.Array,
    hc_sinkhorn_iters: int,
    norm_eps: ArrayLike,
    hc_eps: ArrayLike,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Mixes streams `x` [N, n, D] into a layer's input [N, D], by `weight` [n * (n + 2), n * D].

    It also gives `post` [N, n] and `comb` [N, n, n] for `hc_post`. Tokens go one at a time, since
    XLA's code for a whole batch rounds differently for each size of batch.
    """
    n = x.shape[1]
    rows = widen(Bits(weight.array & jnp.uint32(_HF32_BITS), weight.dtype))
    gains = scale[np.repeat(range(3), [n, n, n * n])]

    def token(streams: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        dot, flat = functools.partial(jnp.dot, precision="highest"), streams.ravel()
        logits = dot(rows, flat) / jnp.sqrt(dot(flat, flat) / flat.size + norm_eps) * gains + base
        pre, post, comb = jnp.split(logits, [n, 2 * n])
        y = _total((jax.nn.sigmoid(pre) + hc_eps)[:, None] * streams, 0)
        return y, 2 * jax.nn.sigmoid(post), _sinkhorn(comb.reshape(n, n), hc_sinkhorn_iters, hc_eps)

    return lax.map(token, x)


def hc_post(x: jax.Array, residual: jax.Array, post: jax.Array, comb: jax.Array) -> jax.Array:
    """Stream j becomes `post[j] * x` plus the sum over i of `comb[i, j] * residual[i]`."""
    return post[..., None] * x[:, None] + _total(comb[..., None] * residual[:, :, None], 1)


@jit
def attend_to_blocks(
    prefix: Bits,
    addend: Bits | None,
    blocks: Bits | None,
    query: Bits,
    gamma: Bits,
    output_gamma: Bits | None,
    eps: ArrayLike,
    output_eps: ArrayLike,
) -> tuple[Bits, Bits, Bits]:
    """`query` [1, H] attends to each token's `blocks` [N, n, H] and `prefix + addend` [N, H].

    The keys are their norms. It gives the mixture's norm, the sum and the mixture, and rounds the
    last two before it uses them.
    """
    dtype = prefix.dtype
    mixed = raw = widen(prefix) if addend is None else rounded(widen(prefix) + widen(addend), dtype)
    if blocks is not None:
        values = jnp.concatenate([widen(blocks), raw[:, None]], axis=1)
        scores = (unit_norm(values, eps) * (widen(gamma) * widen(query))).sum(axis=-1)
        mixed = rounded(_total(jax.nn.softmax(scores)[..., None] * values, 1), dtype)
    output = mixed if output_gamma is None else unit_norm(mixed, output_eps) * widen(output_gamma)
    return narrow(output, dtype), narrow(raw, dtype), narrow(mixed, dtype)
