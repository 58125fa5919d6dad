"""Each expert's rows on a card. One program takes a tile and its matrix, and stores the product."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sim_npu.kernels.core.bits import Bits, as_bits, rearrange
from sim_npu.ops.define.rows import as_operand, resized
from sim_npu.tensor.buffer import Data, bits_dtype, bucket

_FEWEST_ROWS, _MOST_ROWS = 16, 1024


class _Picked(NamedTuple):
    """`stack[at]`, which the program that uses it reads where it lies. A slice would be a copy."""

    stack: jax.Array
    at: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.shape[1:]


def pick(stack: Data, expert: int) -> Any:
    """An expert's part of `stack`, as an operand. A single one serves every expert."""
    at = min(expert, len(stack) - 1)
    return stack[at] if isinstance(stack, np.ndarray) else _Picked(stack, at)


def sliced(operands: Any) -> Any:
    """These operands, with arrays for what `pick` gave."""
    return jax.tree.map(
        lambda x: x.stack[x.at] if isinstance(x, _Picked) else x,
        operands,
        is_leaf=lambda x: isinstance(x, _Picked),
    )


def tiles(owner: np.ndarray, most: int) -> list[slice]:
    """The runs of rows that have one owner, cut to `most` rows each."""
    edges = [0, *(np.flatnonzero(np.diff(owner)) + 1).tolist(), len(owner)]
    return [
        slice(top, min(top + most, stop))
        for start, stop in itertools.pairwise(edges)
        for top in range(start, stop, most)
    ]


def by_owner(
    kernel: Callable[..., Any],
    rows: Sequence[Data],
    owner: np.ndarray,
    operands: Callable[[int], tuple[Any, ...]],
    columns: int,
    dtype: Any,
    /,
    **options: Any,
) -> jax.Array:
    """The one result of `kernel(*rows, *operands(owner), **options)`, for each run of one owner."""
    size = bucket(len(rows[0]), _FEWEST_ROWS, step=2)
    given = [*map(as_operand, resized(rows, size))]
    out = jnp.zeros((size, columns), bits_dtype(np.dtype(dtype)), device=given[0].array.device)
    for tile in tiles(owner, _MOST_ROWS):
        height = bucket(tile.stop - tile.start, _FEWEST_ROWS)
        own = operands(int(owner[tile.start]))
        out = _tile(kernel, tuple(options.items()), height, out, given, tile.start, own)
    return resized([out], len(owner))[0].view(dtype)


@partial(jax.jit, static_argnums=range(3), donate_argnames="out")
def _tile(
    kernel: Callable[..., Any],
    options: tuple[tuple[str, Any], ...],
    height: int,
    out: jax.Array,
    rows: Sequence[Bits],
    start: int,
    operands: tuple[Any, ...],
) -> jax.Array:
    """Rows beyond the owner's are computed too. Their own tiles come later, and replace them."""
    at = start + jnp.arange(height)
    own = (rearrange(x, lambda bits: jnp.take(bits, at, axis=0, mode="clip")) for x in rows)
    (result,) = jax.tree.leaves(kernel(*own, *sliced(operands), **dict(options)))
    return out.at[at].set(as_bits(result).array, mode="drop", unique_indices=True)
