"""Choosing experts, and combining what they give. Axis 0 counts tokens; arithmetic is float32."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from .activation import situ_glu
from .core.bits import Bits, Operand, from_bits, narrow, widen
from .core.programs import jit
from .core.softmax import LOWEST
from .quant import per_row_int8, round_to_int8


def _scores(x: jax.Array, norm_type: int) -> jax.Array:
    if norm_type == 2:  # As the device writes it, which gives 0 below -17 and infinity above 88.
        return jnp.sqrt(jnp.log(1 + jnp.exp(x)))
    return jax.nn.sigmoid(x) if norm_type else jax.nn.softmax(x)


def _best(
    p: jax.Array,
    bias: ArrayLike | None,
    k: int,
    k_group: int,
    group_count: int,
    group_select_mode: int,
) -> jax.Array:
    rank = jnp.nan_to_num(p if bias is None else p + bias, nan=LOWEST)
    if k_group < group_count:
        groups = rank.reshape(len(p), group_count, -1)
        best = lax.top_k(lax.top_k(groups, 1 + group_select_mode)[0].sum(-1), k_group)[1]
        kept = (best[..., None] == jnp.arange(group_count)).any(axis=1)
        rank = jnp.where(kept[..., None], groups, -jnp.inf).reshape(p.shape)
    return lax.top_k(rank, k)[1]


@jax.custom_jvp
def _share(part: jax.Array, total: jax.Array) -> jax.Array:
    """JAX's own derivative squares `total`, which vanishes for very low logits."""
    return part / total


_share.defjvps(lambda d, _, part, total: d / total, lambda d, share, _, total: -d / total * share)


def _weights(p: jax.Array, experts: jax.Array, normalise: int, eps: ArrayLike) -> jax.Array:
    y = jnp.take_along_axis(p, experts, axis=1)
    return _share(y, y.sum(axis=1, keepdims=True) + eps) if normalise else y


def gate(
    x: jax.Array,
    bias: jax.Array | None,
    k: int,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    routed_scaling_factor: ArrayLike,
    eps: ArrayLike,
) -> tuple[jax.Array, ...]:
    """The weights and ids of each token's `k` experts, and every expert's probability."""
    p = _scores(x, norm_type)
    experts = _best(p, bias, k, k_group, group_count, group_select_mode)
    return _weights(p, experts, norm_type or renorm, eps) * routed_scaling_factor, experts, p


@partial(jit, static_argnames=("choice", "norm_type", "normalise"))
def gate_with_given(
    x: Bits,
    given: Bits,
    is_image: Bits,
    bias: Bits | None,
    image_bias: Bits | None,
    factor: ArrayLike,
    eps: ArrayLike,
    *,
    choice: tuple[int, int, int, int],
    norm_type: int,
    normalise: bool,
) -> tuple[Operand, ...]:
    """As `gate`, but a token keeps its experts in `given` [N, k] unless those are -1.

    A token that `is_image` [N] is ranked with `image_bias`. `choice` is k and the three numbers
    that describe the groups.
    """
    p, offset = _scores(widen(x), norm_type), 0.0 if bias is None else widen(bias)
    if image_bias is not None:
        offset = jnp.where(is_image.array[:, None], widen(image_bias), offset)
    experts = jnp.where(from_bits(given) < 0, _best(p, offset, *choice), from_bits(given))
    return narrow(_weights(p, experts, normalise, eps) * factor, x.dtype), experts, p


def gate_softmax(x: jax.Array, finished: jax.Array | None, k: int) -> tuple[jax.Array, ...]:
    """A finished token is sent to the expert after the last. The third result is a placeholder."""
    y, experts, _ = gate(x, None, k, 1, 1, 0, 0, 0, 1.0, 0.0)
    if finished is not None:
        experts = jnp.where(finished[:, None], x.shape[1], experts)
    return y, experts, experts


@partial(jit, static_argnames="dynamic")
def quantise_routed(
    x: Bits, expert: Bits, scale: Bits | None, offset: Bits | None, *, dynamic: bool
) -> tuple[jax.Array, ...]:
    """int8 rows, after each expert's row of `scale`, and if `dynamic` each row's own scale."""
    y = widen(x)
    if scale is not None:
        y *= jnp.take(widen(scale).reshape(scale.shape[0], -1), expert.array, axis=0, mode="clip")
    if dynamic:
        return per_row_int8(y)
    return (round_to_int8(y if offset is None else y + widen(offset)),)


def dequant_situ_quant(
    x: jax.Array,
    weight_scale: jax.Array,
    token_scale: jax.Array,
    beta: ArrayLike,
    linear_beta: ArrayLike,
) -> tuple[jax.Array, jax.Array]:
    """An expert's int32 sums [N, 2 * C], activated, as int8 [N, C] with a scale for each row."""
    return per_row_int8(situ_glu(x * weight_scale * token_scale.reshape(-1, 1), beta, linear_beta))


@jit
def combine(terms: Bits, weights: Bits, biases: Bits | None, *skips: Bits) -> tuple[Bits]:
    """The sum of the `skips` [N, D], and of `terms` plus `biases` [N, K, D] by `weights` [N, K]."""
    values = widen(terms) if biases is None else widen(terms) + widen(biases)
    weighted = values * widen(weights)[..., None]
    # Added one by one, the terms are widened as they are read. A reduction would first store them
    # all, and take four times as long.
    first, *others = jnp.unstack(weighted, axis=1)
    return (narrow(sum([*others, *map(widen, skips)], first), terms.dtype),)
