"""The lightning indexer on an accelerator, which scores and ranks for many queries at once."""

from functools import partial

import jax
import jax.numpy as jnp

from ..core.bits import Bits
from .sparse import index_scores


@partial(jax.jit, static_argnames="count")
def best_keys(
    operands: list[Bits | None], visible: jax.Array, *, count: int
) -> tuple[jax.Array, jax.Array]:
    """The `count` best keys of each query and their scores, both [N, Q, count].

    `operands` are those of `index_scores`, for each of N groups of Q queries. A query sees the
    first `visible` [N, Q] keys of its group, and the others may hold anything. Ties go to the lower
    position and NaN comes last. Beyond the keys that it sees, a query gets -1 and -inf.
    """
    scores = jax.vmap(index_scores)(*operands).mT
    scores = jnp.pad(scores, ((0, 0), (0, 0), (0, max(count - scores.shape[2], 0))))
    seen = jnp.arange(scores.shape[2]) < visible[..., None]
    rising = jnp.where(seen & ~jnp.isnan(scores), -scores, jnp.inf)
    best, seen = jnp.argsort(rising, stable=True)[..., :count], seen[..., :count]
    values = jnp.take_along_axis(scores, best, axis=2)
    return jnp.where(seen, best, -1).astype(jnp.int32), jnp.where(seen, values, -jnp.inf)
