"""Attention over selected keys, as DeepSeek-V3.2's sparse attention needs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .bits import Operand, in_place, rearrange
from .checks import expect
from .decode import Indices, mla_decode

__all__ = ["mla_sparse"]


def mla_sparse(
    q: Operand,
    q_rope: Operand,
    kv: Operand,
    kv_rope: Operand,
    block_table: Indices,
    selected: Indices,
    *,
    scale: ArrayLike,
    return_lse: bool = False,
) -> Any:
    """`mla_decode` over an ND cache, where each token attends to a list of keys of its own.

    `selected` is int32 [B, K], or [B, G, K] like `q`: positions within the sequence, in any order.
    Negative entries are padding, and a repeated position counts twice. Time is proportional to the
    keys selected, whatever the length of the sequence. A position beyond the table gives NaN.
    """
    out, lse = _sparse(q, q_rope, in_place(kv), in_place(kv_rope), block_table, selected, scale)
    return (out, lse) if return_lse else out


@jax.jit
def _sparse(
    q: Any, q_rope: Any, kv: Any, kv_rope: Any, table: Any, selected: Any, scale: Any
) -> tuple[Any, jax.Array]:
    """The same kernel serves: each token is a sequence, and each cache row a page."""
    expect("q", q, jnp.floating, ("B", "H", "C"), ("B", "G", "H", "C"))
    expect("kv", kv, jnp.floating, ("N", "S", 1, "C"))
    expect("block_table", table, jnp.integer, (q.shape[0], "M"))
    expect("selected", selected, jnp.integer, (*q.shape[:-2], "K"))
    (blocks, size), count = kv.shape[:2], selected.shape[-1]
    positions = -jnp.sort(-selected.astype(jnp.int32)).reshape(len(table), -1)  # Padding goes last.
    pages = jnp.take_along_axis(table, positions // size, axis=1, mode="fill", fill_value=-1)
    slots = jnp.where((pages >= 0) & (pages < blocks), pages * size + positions % size, -1)
    q_rows, rope_rows = (rearrange(x, lambda a: a.reshape(-1, *a.shape[-2:])) for x in (q, q_rope))
    rows, ropes = (rearrange(x, lambda a: a.reshape(-1, 1, *a.shape[2:])) for x in (kv, kv_rope))
    lengths = (selected >= 0).sum(axis=-1).ravel()
    out, lse = mla_decode(
        q_rows,
        rope_rows,
        rows,
        ropes,
        slots.reshape(-1, count),
        lengths,
        scale=scale,
        return_lse=True,
    )
    return rearrange(out, lambda array: array.reshape(q.shape)), lse.reshape(q.shape[:-1])
