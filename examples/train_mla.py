"""Trains one small MLA layer to recall the token two places back, through `mla_prefill`."""

import jax
import jax.numpy as jnp

from sim_npu import kernels

VOCABULARY, LENGTH, HIDDEN, HEADS, LATENT, WIDTH, ROPE = 16, 48, 32, 2, 16, 8, 8
SHAPES = {
    "embed": (VOCABULARY, HIDDEN),
    "query": (HIDDEN, HEADS, WIDTH + ROPE),
    "down": (HIDDEN, LATENT + ROPE),
    "up": (LATENT, HEADS, 2 * WIDTH),
    "out": (HEADS, WIDTH, VOCABULARY),
}


def rotate(x):
    angles = jnp.arange(LENGTH)[:, None, None] * 0.5 ** jnp.arange(ROPE // 2)
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def by_distance(bias, scores, head, query, key):
    return scores + bias[head, jnp.clip(query - key, 0, bias.shape[1] - 1)]


def loss(weights, tokens):
    x = weights["embed"][tokens]
    q, q_rope = jnp.split(jnp.einsum("td,dhw->thw", x, weights["query"]), [WIDTH], axis=-1)
    latent, k_rope = jnp.split(x @ weights["down"], [LATENT], axis=-1)
    k, v = jnp.split(jnp.einsum("tc,chw->thw", latent, weights["up"]), 2, axis=-1)
    out = kernels.mla_prefill(
        q,
        rotate(q_rope),
        k,
        rotate(k_rope[:, None]),
        v,
        scale=(WIDTH + ROPE) ** -0.5,
        causal=True,
        score_fn=jax.tree_util.Partial(by_distance, weights["bias"]),
    )
    logits = jnp.einsum("thw,hwv->tv", out, weights["out"])
    return -jax.nn.log_softmax(logits[2:])[jnp.arange(LENGTH - 2), tokens[:-2]].mean()


def step(weights, tokens):
    value, gradients = jax.value_and_grad(loss)(weights, tokens)
    return jax.tree.map(lambda w, g: w - 0.3 * g, weights, gradients), value


@jax.jit
def train():
    """Returns the loss at each of 600 steps."""
    data, *keys = jax.random.split(jax.random.key(0), 1 + len(SHAPES))
    weights = {"bias": jnp.zeros((HEADS, 8))}
    for key, (name, shape) in zip(keys, SHAPES.items(), strict=True):
        weights[name] = jax.random.normal(key, shape) * shape[0] ** -0.5
    return jax.lax.scan(step, weights, jax.random.randint(data, (600, LENGTH), 0, VOCABULARY))[1]


if __name__ == "__main__":
    for index, value in list(enumerate(train()))[99::100]:
        print(f"step {index + 1}: loss {value:.3f}")
