"""From hidden states to MLA's absorbed query, latent and rotary key."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .core.bits import Bits, Operand, narrow, rearrange, rounded, widen
from .core.programs import jit
from .matmul import int8_product, linear
from .norm import unit_norm
from .quant import quantise
from .rope import rotary_mul


class Projection(NamedTuple):
    """An RMS norm and a linear layer from K to M columns. What is `None` is skipped.

    An int8 weight needs `descale`. Its input is quantised with `scale` and
    `offset` or, without them, symmetrically token by token.
    """

    weight: Bits
    """`[M, K]` in NZ layout, `[1, K / c, M, c]`."""
    gamma: Operand | None = None
    beta: Operand | None = None
    descale: Operand | None = None
    scale: Operand | None = None
    offset: Operand | None = None
    bias: Bits | None = None
    """int32 `[M]`, added before `descale` is applied."""


@jit
def mla_preprocess(
    x: Operand,
    cos: Operand,
    sin: Operand,
    *,
    down: Projection,
    up: Projection,
    latent_gamma: Operand,
    absorb: Operand,
    epsilon: float,
    q_scale: Operand | None = None,
    latent_scale: Operand | None = None,
) -> list[Bits]:
    """Projects each token on its own, so rows of padding may hold anything.

    x: [N, D], of a half type. cos, sin: [N, R]. latent_gamma: [C].
    down: to the latent, the rotary key and the compressed query, side by side.
    up: from the compressed query to H heads of P plain and R rotary columns.
    absorb: the key up-projection [H, P, C], or in NZ layout [H, C / c, P, c].
    q_scale [H] multiplies the query and latent_scale [1] divides the latent; each makes it int8.
    Returns the query [N, H, C], its rotary part [N, H, R], the latent [N, C], the rotary key
    [N, R], and the compressed query [N, query rank] after its norm and before it is quantised.
    Arithmetic is float32, and every matrix product is rounded to the type of `x`.
    """
    half, width, rotary = x.dtype, latent_gamma.shape[0], cos.shape[1]
    heads, plain = absorb.shape[0], absorb.shape[-2]
    cos, sin = widen(cos), widen(sin)

    compressed = _project(_normed(widen(x), down, epsilon), down, half)
    latent, key, query = jnp.split(compressed, [width, width + rotary], axis=1)
    latent = unit_norm(latent, epsilon) * widen(latent_gamma)
    inner = _normed(query, up, epsilon)
    query = _project(inner, up, half).reshape(-1, heads, plain + rotary)

    if len(absorb.shape) == 4:
        absorb = rearrange(absorb, lambda w: w.swapaxes(1, 2).reshape(heads, plain, width))
    q = jnp.einsum("nhp,hpc->nhc", query[..., :plain], widen(absorb), precision="highest")
    if q_scale is not None:
        q = quantise(rounded(q, half) * widen(q_scale)[:, None])
    if latent_scale is not None:
        latent = quantise(latent * (1 / widen(latent_scale)))
    q_rope = rotary_mul(query[..., plain:], cos[:, None], sin[:, None], "half")
    results = q, q_rope, latent, rotary_mul(key, cos, sin, "half"), inner
    return [narrow(each, jnp.int8 if each.dtype == jnp.int8 else half) for each in results]


def _normed(x: jax.Array, p: Projection, epsilon: float) -> jax.Array:
    x = x if p.gamma is None else unit_norm(x, epsilon) * widen(p.gamma)
    return x if p.beta is None else x + widen(p.beta)


def _project(x: jax.Array, p: Projection, half: jax.typing.DTypeLike) -> jax.Array:
    if p.descale is None:
        rows, columns = narrow(x[:, None], half), p.weight.shape[2]
        y = linear(lax.optimization_barrier(rows), p.weight, None, columns=columns, transposed=True)
        return widen(lax.optimization_barrier(y))[:, 0]
    weight = Bits(p.weight.array[0], p.weight.dtype)
    if p.scale is None or p.offset is None:
        token_scale = jnp.abs(x).max(axis=1, keepdims=True) / 127
        sums = int8_product(quantise(x * (1 / token_scale)), weight)
        return rounded(sums.astype(jnp.float32) * widen(p.descale) * token_scale, half)
    sums = int8_product(quantise(x * (1 / widen(p.scale)) + widen(p.offset)), weight)
    if p.bias is not None:
        sums += lax.bitcast_convert_type(p.bias.array, jnp.int32)
    return rounded(sums.astype(jnp.float32) * widen(p.descale), half)
