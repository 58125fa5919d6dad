"""An operator of your own: attention with soft-capped scores, behind the same gate.

sim-npu run --plugin=examples/own_operator.py --op=CappedAttention --param=cap=20
sim-npu explain --plugin=examples/own_operator.py CappedAttention
"""

import jax
import jax.numpy as jnp
import numpy as np

from sim_npu import ops


@ops.register
class CappedAttention(ops.Whole):
    """Every head attends to the same latents, with scores limited to `cap` by a tanh."""

    cap: float = ops.param(30.0, ops.Float(), "The largest score.")

    inputs = {"query": ops.T("heads width", fill=0.4), "latents": ops.T("length width")}
    outputs = {"out": ops.T("heads width")}
    rules = [ops.Require("cap", "cap > 0", "Try 30.")]
    sizes = {"heads": 4, "length": 50, "width": 64}
    work = ops.Work(cube="4 * heads * length * width")

    def kernel(query, latents, cap):
        return jax.nn.softmax(cap * jnp.tanh(query @ latents.T / cap)) @ latents

    def oracle(query, latents, cap):
        weights = np.exp(cap * np.tanh(query @ latents.T / cap) - cap)
        return weights @ latents / weights.sum(axis=1, keepdims=True)
