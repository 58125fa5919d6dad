"""Checks an MLA decode of your own in one call: `python examples/check_your_mla.py`."""

import jax
import jax.numpy as jnp

from sim_npu import testing


@jax.jit
def my_decode(q, q_rope, kv, kv_rope, block_table, lengths, *, scale):
    live = jnp.arange(block_table.shape[1] * kv.shape[1]) < lengths[:, None]
    keys = jnp.concatenate([kv[block_table], kv_rope[block_table]], -1).reshape(*live.shape, -1)
    keys = jnp.where(live[..., None], keys, 0).astype(jnp.float32)  # Unused rows may hold NaN.
    queries = jnp.concatenate([q, q_rope], -1).astype(jnp.float32)
    scores = scale * jnp.einsum("bhd,btd->bht", queries, keys, precision="highest")
    weights = jax.nn.softmax(scores, where=live[:, None])
    return jnp.matmul(weights, keys[..., : q.shape[-1]], precision="highest").astype(q.dtype)


if __name__ == "__main__":
    for result in testing.check_mla(my_decode, dtypes="bfloat16"):
        print(f"{result.error:.1e}  {result.name}")
