"""An operator of your own: attention with soft-capped scores, behind the same gate.

sim-npu run --plugin=examples/own_operator.py --op=CappedAttention --param=cap=20
sim-npu explain --plugin=examples/own_operator.py CappedAttention
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from sim_npu import gate, ops


@ops.register
@dataclass(frozen=True, kw_only=True)
class CappedAttention(ops.JaxOperator):
    """Every head attends to the same latents, with scores limited to `cap` by a tanh."""

    cap: float = ops.param(30.0, ops.Float(), "The largest score.")

    def creation_rules(self):
        yield gate.parameter("capped.cap", "cap > 0", self.cap > 0, f"{self.cap}", "Try 30.")

    def signature(self):
        return gate.Signature(
            self.name,
            inputs=(gate.Slot("query", "[H, C]"), gate.Slot("latents", "[L, C]")),
            outputs=(gate.Slot("out", "[H, C]"),),
            rules=(gate.shapes("capped.shapes", "Use one width.", query="H C", latents="L C"),),
        )

    def function(self, query, latents):
        keys = latents.astype(jnp.float32)
        scores = self.cap * jnp.tanh(query.astype(jnp.float32) @ keys.T / self.cap)
        return (jax.nn.softmax(scores) @ keys).astype(query.dtype)

    def sample(self, rng, dtype, heads=4, length=50):
        """Sizes: `heads`, `length`."""
        query, latents = rng.normal(0, 0.4, (heads, 64)), rng.normal(0, 1, (length, 64))
        return {"query": query.astype(dtype), "latents": latents.astype(dtype)}

    def reference(self, inputs):
        query, latents = (array.astype(np.float64) for array in inputs.values())
        weights = np.exp(self.cap * np.tanh(query @ latents.T / self.cap) - self.cap)
        return [weights @ latents / weights.sum(axis=1, keepdims=True)]
