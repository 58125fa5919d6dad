"""Attention of one tile of queries under an explicit mask, with its statistics and gradient."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ..core.softmax import LOWEST

Operands = tuple[Any, Any, Any, Any]
"""Float32 queries [Q, H, D], keys [K, Hk, D] and values [K, Hk, Dv], and sinks [H] or None."""


@jax.jit
def attend_tile(operands: Operands, hidden: jax.Array, scale: ArrayLike) -> tuple[jax.Array, ...]:
    """Returns the output [Q, H, Dv], each row's largest score [Q, H] and its sum of weights.

    `hidden` is bool [1 or H, Q, K]. A row that sees nothing gives 0.
    """
    q, k, v, sinks = operands
    (rows, heads, _), key_heads = q.shape, k.shape[1]
    grouped = q.reshape(rows, key_heads, heads // key_heads, -1)
    scores = jnp.einsum("qhgd,khd->hgqk", grouped, k, precision="highest").reshape(heads, rows, -1)
    scores = jnp.where(hidden, -jnp.inf, scale * scores)
    sinks = -jnp.inf if sinks is None else sinks[:, None]
    peak = lax.stop_gradient(jnp.maximum(scores.max(axis=2, initial=LOWEST), sinks))
    weights = jnp.exp(scores - peak[..., None])
    total = weights.sum(axis=2) + jnp.exp(sinks - peak)
    weights = weights.reshape(key_heads, heads // key_heads, rows, -1)
    out = jnp.einsum("hgqk,khd->qhgd", weights, v, precision="highest").reshape(rows, heads, -1)
    return out / jnp.where(total == 0, 1, total).T[..., None], peak.T, total.T


@jax.jit
def tile_gradients(operands: Operands, hidden: jax.Array, scale: ArrayLike, grad: jax.Array) -> Any:
    """The gradients of the operands, from that of the output."""
    return jax.vjp(lambda varied: attend_tile(varied, hidden, scale)[0], operands)[1](grad)[0]
