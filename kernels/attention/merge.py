"""Joining attention results that were computed over separate shares of the keys."""

import jax
import jax.numpy as jnp
from jax import lax

from ..core.bits import Bits, Operand, narrow, widen
from ..core.programs import jit
from .checks import expect


@jit
def merge_attention(outs: Operand, lses: Operand) -> tuple[jax.Array | Bits, jax.Array]:
    """Attention over all keys, from attention over each of P disjoint shares of them.

    The arithmetic is float32, stable at any magnitude, and differentiable in both arguments.

    Args:
        outs: [P, ..., D], each share's output.
        lses: [P, ...], each share's log-sum-exp of scores. A part with -inf saw no key: it has
            weight zero and gets no gradient, whatever its output holds.

    Returns:
        [..., D] in the dtype of `outs`, and as `Bits` if that is, and its float32 log-sum-exp
        [...]. Where no part saw a key they are 0 and -inf, so a result can be merged again.

    Raises:
        ValueError: the shapes or dtypes do not fit together.
    """
    expect("outs", outs, jnp.floating, ("P", *outs.shape[1:-1], "D"))
    expect("lses", lses, jnp.floating, outs.shape[:-1])
    logs = widen(lses)
    empty = logs == -jnp.inf
    blind = empty.all(axis=0)
    peak = lax.stop_gradient(jnp.where(blind, 0, logs.max(axis=0)))
    weights = jnp.exp(logs - peak)
    total = jnp.where(blind, 1, weights.sum(axis=0))
    out = weighted_sum(jnp.where(empty[..., None], 0, widen(outs)), weights / total)
    lse = jnp.where(blind, -jnp.inf, peak + jnp.log(total))
    return (narrow(out, outs.dtype) if isinstance(outs, Bits) else out.astype(outs.dtype)), lse


@jit
def weighted_sum(parts: jax.Array, weights: jax.Array) -> jax.Array:
    """Adds up `parts` [P, ..., D] times `weights` [P, ...]. A zero weight keeps a NaN."""
    return (weights[..., None] * parts).sum(axis=0)
