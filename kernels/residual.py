"""Residual connections that a model learns to mix. Axis 0 counts tokens; arithmetic is float32."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from .core.bits import Bits, narrow, rounded, widen
from .core.programs import jit
from .norm import unit_norm

_HF32_BITS = 0xFFFFE000
"""What the device's fast float32 product keeps of a weight."""


def _total(x: jax.Array, axis: int) -> jax.Array:
    """Sums a short axis term by term, in an order that no batch size changes."""
    return functools.reduce(jnp.add, jnp.unstack(x, axis=axis))


def _sinkhorn(logits: jax.Array, iterations: int, eps: ArrayLike) -> jax.Array:
    """Brings `[N, n, n]` close to matrices whose rows and columns all sum to 1."""

    def balanced(x: jax.Array, axis: int, eps: ArrayLike = eps) -> jax.Array:
        return x / jnp.expand_dims(_total(x, axis) + eps, axis)

    first = balanced(jnp.exp(logits - logits.max(axis=2, keepdims=True)), 2, 0.0) + eps
    return lax.fori_loop(
        1, iterations, lambda _, x: balanced(balanced(x, 2), 1), balanced(first, 1)
    )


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

    It also gives `post` [N, n] and `comb` [N, n, n] for `hc_post`. The long sums are taken one
    token at a time, so that a token's bits do not depend on the batch or on its place there.
    """
    tokens, n, _ = x.shape
    rows = widen(Bits(weight.array & jnp.uint32(_HF32_BITS), weight.dtype))
    dot = functools.partial(jnp.dot, precision="highest")
    products, energy = lax.map(lambda f: (dot(rows, f), dot(f, f)), x.reshape(tokens, -1))
    logits = products / jnp.sqrt(energy[:, None] / rows.shape[1] + norm_eps)
    pre, post, comb = (
        part * gain + bias
        for part, gain, bias in zip(
            jnp.split(logits, [n, 2 * n], axis=1), scale, jnp.split(base, [n, 2 * n]), strict=True
        )
    )
    y = _total((jax.nn.sigmoid(pre) + hc_eps)[..., None] * x, 1)
    return y, 2 * jax.nn.sigmoid(post), _sinkhorn(comb.reshape(-1, n, n), hc_sinkhorn_iters, hc_eps)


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
