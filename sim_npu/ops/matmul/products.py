"""Multiplying each row by its own expert's matrix, at a cost that follows the rows."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from sim_npu.gate import Call
from sim_npu.kernels import Bits
from sim_npu.kernels import experts as kernels
from sim_npu.kernels.core.bits import Operand, aligned_empty
from sim_npu.kernels.core.platforms import on_card
from sim_npu.kernels.core.threads import in_threads
from sim_npu.kernels.int4 import PER_WORD
from sim_npu.kernels.matmul import linear
from sim_npu.ops.define.rows import as_operand, map_rows, to_numpy
from sim_npu.ops.matmul import card
from sim_npu.tensor.buffer import Data

_HEIGHTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 128)
"""How many rows a kernel call takes. A run of rows is padded to one of these, or cut up."""
_THREADED = 1 << 19
"""From this many values a matrix, a second thread gains more than it costs."""

_compiled: set[Any] = set()

Weights = Callable[[int], Bits]
"""Gives an expert's matrix."""


def is_transposed(weight: Any) -> bool:
    """Whether a torch tensor is the view of one whose last two axes are swapped."""
    if weight.ndim < 2 or weight.shape[-2:] == (1, 1):
        return False
    return bool(weight.stride()[-2:] == (1, weight.shape[-2]))


def matrices(call: Call, slot: str, *shape: int) -> Weights:
    """Those of a slot, stacked along its first axis. A single one serves every expert."""
    stack = call.bits(slot, shape) if on_card() else as_operand(call.array(slot).reshape(shape))
    return lambda expert: Bits(card.pick(stack.array, expert), stack.dtype)


def multiply(
    x: Data,
    owner: np.ndarray,
    weights: Weights,
    dtype: Any,
    *,
    transposed: bool = False,
    antiquant: Callable[[int], kernels.Antiquant] | None = None,
) -> Data:
    """The first `len(owner)` rows of `x`, each times the matrix of expert `owner[row]`.

    An int32 matrix is int4, packed along its last axis.
    """
    matrix = weights(int(owner[0]))
    stored = matrix.shape[0], matrix.shape[1] * (PER_WORD if matrix.dtype == np.int32 else 1)
    columns = stored[0 if transposed else 1]

    def operands(expert: int) -> tuple[Any, ...]:
        return weights(expert), antiquant and antiquant(expert)

    options = {"transposed": transposed, "dtype": np.dtype(dtype)}
    return by_expert(kernels.expert_product, x, owner, operands, columns, dtype, **options)


def by_expert(
    kernel: Callable[..., Operand],
    x: Data,
    owner: np.ndarray,
    operands: Callable[[int], tuple[Any, ...]],
    columns: int,
    dtype: Any,
    /,
    **options: Any,
) -> Data:
    """`kernel(rows, *operands(expert), **options)`, for each run of rows that has one owner.

    For rows on the host, every height that so many could need is compiled at once, so that a new
    routing compiles nothing.
    """
    if not isinstance(x, np.ndarray):
        return card.by_owner(kernel, [x], owner, operands, columns, dtype, **options)
    own = (lambda expert: card.sliced(operands(expert))) if on_card() else operands
    heights = _HEIGHTS[: bisect_left(_HEIGHTS, len(x)) + 1]
    bits, first = as_operand(x).array, int(owner[0])
    out = aligned_empty((len(owner), columns), dtype)

    def product(expert: int, rows: np.ndarray, height: int) -> np.ndarray:
        padded = aligned_empty((height, x.shape[1]), bits.dtype)
        padded[: len(rows)], padded[len(rows) :] = rows, 0
        return to_numpy(kernel(Bits(padded, x.dtype), *own(expert), **options))[: len(rows)]

    def run(rows: slice) -> None:
        height = heights[bisect_left(heights, rows.stop - rows.start)]
        out[rows] = product(int(owner[rows.start]), bits[rows], height)

    leaves, structure = jax.tree.flatten(operands(first))
    form = kernel, structure, tuple(map(np.shape, leaves)), x.dtype, *options.values()
    for height in heights:
        if (form, height) not in _compiled:
            product(first, bits[:0], height)
            _compiled.add((form, height))
    tiles = card.tiles(owner, heights[-1])
    if len(tiles) > 1 and x.shape[1] * out.shape[1] >= _THREADED:
        in_threads(run, tiles)
    else:
        for tile in tiles:
            run(tile)
    return out


def rescale(
    sums: Data,
    group: np.ndarray,
    dtype: Any,
    *,
    row_scale: Data | None = None,
    scale: Data | None = None,
    bias: Data | None = None,
    offset: Data | None = None,
) -> Data:
    """`kernels.rescale`, for tables that have a row for each group, or one for all."""
    given = scale, bias, offset
    tables = (x if x is None else as_operand(x.reshape(-1, x.shape[-1])) for x in given)
    rows = [sums, group, None if row_scale is None else row_scale[: len(sums)]]
    return map_rows(partial(kernels.rescale, dtype=np.dtype(dtype)), rows, *tables)[0]


def per_head(
    x: Data, weight: Bits, columns: int, bias: Bits | None = None, transposed: bool = False
) -> Data:
    """`linear` of `x` [rows, heads, k], for any number of rows."""
    kernel = partial(linear, weight=weight, bias=bias, columns=columns, transposed=transposed)
    return map_rows(lambda rows: [kernel(rows)], [x], fewest=8)[0]
