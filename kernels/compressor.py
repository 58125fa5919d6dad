"""Pooling each run of tokens into one entry, by a softmax for each channel. Axis 0 counts rows.

A token's state is float32 [2 * W]: W values, and then a score for each. A window is the states
that one entry pools, as [tokens, 2, D]. A score of -inf leaves a token out.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from .core.bits import Bits, from_bits, narrow, widen
from .core.programs import jit
from .experts import expert_product
from .norm import layer_norm, unit_norm
from .rope import rotary_mul


def _project(x: Bits, weight: Bits) -> jax.Array:
    return widen(expert_product(x, weight, None, transposed=True, dtype=jnp.float32))


def _pool(values: jax.Array, scores: jax.Array) -> jax.Array:
    return (jax.nn.softmax(scores, axis=1) * values).sum(axis=1)


@jit
def biased_states(x: Bits, places: Bits, wkv: Bits, wgate: Bits, bias: Bits) -> tuple[jax.Array]:
    """Of `x` [N, h] and weights [W, h]. Scores get the row of `bias` [r, W] that `places` name."""
    scores = _project(x, wgate) + widen(bias)[from_bits(places)]
    return (jnp.concatenate([_project(x, wkv), scores], axis=1),)


@jit
def normed_states(
    x: Bits, wk: Bits, wgate: Bits, gamma: Bits | None, beta: Bits | None, epsilon: ArrayLike
) -> tuple[jax.Array]:
    """As `biased_states`, but scores get no bias, and values a layer norm if there is a `gamma`."""
    values = _project(x, wk)
    if gamma is not None and beta is not None:
        values = layer_norm(values, widen(gamma), widen(beta), epsilon)
    return (jnp.concatenate([values, _project(x, wgate)], axis=1),)


@partial(jit, static_argnames=("style", "dtype"))
def compress(
    windows: Bits,
    cos: Bits,
    sin: Bits,
    gamma: Bits,
    epsilon: ArrayLike,
    *,
    style: str,
    dtype: DTypeLike,
) -> tuple[Bits]:
    """[N, D]: pooled, normed, and with the last R channels rotated by `cos` and `sin` [N, R]."""
    entries = unit_norm(_pool(*jnp.unstack(widen(windows), axis=2)), epsilon) * widen(gamma)
    plain, turned = jnp.split(entries, [entries.shape[1] - cos.shape[1]], axis=1)
    turned = rotary_mul(turned, widen(cos), widen(sin), style)
    return (narrow(jnp.concatenate([plain, turned], axis=1), dtype),)


@partial(jit, static_argnames="dtype")
def pool_keys(windows: Bits, bias: Bits, *, dtype: DTypeLike) -> tuple[Bits]:
    """[N, D]: pooled by the scores plus `bias` [tokens, D]."""
    values, scores = jnp.unstack(widen(windows), axis=2)
    return (narrow(_pool(values, scores + widen(bias)), dtype),)
