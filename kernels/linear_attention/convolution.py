"""The causal convolution that mixes each channel with its own last few tokens."""

import jax
import jax.numpy as jnp

from ..attention.checks import expect
from ..core.bits import Operand, widen
from ..core.programs import jit


@jit
def causal_conv1d(
    x: Operand, weight: Operand, bias: Operand | None = None, history: Operand | None = None
) -> tuple[jax.Array, jax.Array]:
    """Convolves one sequence. `jax.vmap` makes a batch of it.

    x: [T, C].
    weight, bias: [W, C] and [C]. The last row of the weight meets the current token.
    history: [W - 1, C], the tokens before x; zeros by default.
    Returns y [T, C] and the next call's history, both in x's dtype. Sums are float32.
    """
    expect("x", x, jnp.floating, ("T", "C"))
    tokens, channels = x.shape
    expect("weight", weight, jnp.floating, ("W", channels))
    before = weight.shape[0] - 1, channels
    history = jnp.zeros(before) if history is None else history
    expect("history", history, jnp.floating, before)
    z = jnp.concatenate([widen(history), widen(x)])
    y = jnp.zeros(channels)
    if bias is not None:
        expect("bias", bias, jnp.floating, (channels,))
        y = widen(bias)
    for at, row in enumerate(widen(weight)):
        y += row * z[at : at + tokens]
    return y.astype(x.dtype), z[tokens:].astype(x.dtype)
