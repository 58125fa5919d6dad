"""The gated delta rule for one token, which is also its definition."""

import jax
import jax.numpy as jnp

from ..attention.checks import expect
from ..core.bits import Operand, widen
from ..core.programs import jit


@jit
def delta_rule_step(
    q: Operand,
    k: Operand,
    v: Operand,
    g: Operand,
    beta: Operand,
    state: Operand,
    *,
    scale: float | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Advances each of B sequences by one token.

    A head's state S decays to `S * exp(g)`, learns `beta * outer(v - S @ k, k)`, and then gives
    `scale * S @ q`.

    q, k: [B, Hk, K]. Value head h uses query and key head `h // (H / Hk)`.
    v, beta: [B, H, V] and [B, H].
    g: the logarithm of the decay: [B, H], or [B, H, K] for each key channel apart.
    state: [B, H, V, K].
    scale: by default `K ** -0.5`.
    Returns the output [B, H, V] in v's dtype, and the new state. That and all sums are float32.
    """
    heads, width, depth = check_tokens("B", q, k, v, g, beta)
    expect("state", state, jnp.floating, (q.shape[0], heads, width, depth))
    query, key = (widen(x).repeat(heads // q.shape[1], 1)[:, :, None] for x in (q, k))
    decayed = widen(state) * jnp.exp(widen(g)).reshape(*beta.shape, 1, -1)
    learnt = widen(beta)[..., None] * (widen(v) - (decayed * key).sum(-1))
    new = decayed + learnt[..., None] * key
    out = (new * query).sum(-1) * (depth**-0.5 if scale is None else scale)
    return out.astype(v.dtype), new


def check_tokens(
    rows: str, q: Operand, k: Operand, v: Operand, g: Operand, beta: Operand
) -> tuple[int, int, int]:
    """Returns a state's shape, or raises ValueError. `rows` is what to call the first axis."""
    expect("q", q, jnp.floating, (rows, "Hk", "K"))
    count, key_heads, depth = q.shape
    expect("k", k, jnp.floating, q.shape)
    expect("v", v, jnp.floating, (count, "H", "V"))
    _, heads, width = v.shape
    if heads % key_heads:
        raise ValueError(f"v: expected a multiple of the {key_heads} key heads, got {heads}.")
    expect("g", g, jnp.floating, (count, heads), (count, heads, depth), (count, heads, 1))
    expect("beta", beta, jnp.floating, (count, heads))
    return heads, width, depth
