"""Adds tiles to the softmax of the sequences that own them, with the same bits on every run."""

import jax
import jax.numpy as jnp
from jax import lax

from ..core.softmax import LOWEST, OnlineSoftmax

_RADIX = 8


def merged(state: OnlineSoftmax, parts: OnlineSoftmax, owner: jax.Array) -> OnlineSoftmax:
    """Adds each of `parts` to the row of `state` that is its `owner`. Owners are in order."""
    old = OnlineSoftmax(*(x.at[owner].get(mode="clip") for x in state))
    alike = (owner[:, None] == owner)[..., None]
    peak = jnp.maximum(old.peak, jnp.where(alike, parts.peak, LOWEST).max(axis=1))
    decay, weight = jnp.exp(old.peak - peak), jnp.exp(parts.peak - peak)
    total = decay * old.total + jnp.where(alike, weight * parts.total, 0).sum(axis=1)
    sums = _running_sums(weight[..., None] * parts.weighted, owner)
    new = peak, total, decay[..., None] * old.weighted + sums
    # Only an owner's last tile, which has its whole sum, is stored.
    rows = jnp.where(owner != jnp.append(owner[1:], -1), owner, len(state.peak))
    return OnlineSoftmax(*(x.at[rows].set(y, mode="drop") for x, y in zip(state, new, strict=True)))


def _running_sums(terms: jax.Array, owner: jax.Array) -> jax.Array:
    """Each of `terms` [N, H, C] plus those before it of the same owner, in a few passes.

    A scatter would add them in no fixed order, and a product with zeros and ones would pass one
    owner's NaN to the others.
    """

    def earlier(x: jax.Array, distance: int) -> jax.Array:
        own = (owner[distance:] == owner[:-distance])[:, None, None]
        return jnp.pad(jnp.where(own, x[:-distance], 0), ((distance, 0), (0, 0), (0, 0)))

    reach = 1
    while reach < len(terms):
        distances = range(reach, min(_RADIX * reach, len(terms)), reach)
        terms = lax.optimization_barrier(sum((earlier(terms, d) for d in distances), terms))
        reach *= _RADIX
    return terms
