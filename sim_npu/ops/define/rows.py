"""Running a kernel whose rows are independent, so that any row count compiles few programs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sim_npu.gate import Call
from sim_npu.kernels import Bits
from sim_npu.kernels.core.bits import Operand, aligned_empty
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Rows, Taint, Write
from sim_npu.ops.define.repeats import equal_runs, repeated
from sim_npu.tensor.buffer import Data, aligned_copy, bucket

_FEWEST_ROWS, _MOST_ROWS = 16, 1024
_ALIKE_VALUES = 4096
"""XLA sums a tile of fewer values in another order."""
_WIDE, _MOST_VALUES = 1 << 15, 1 << 22


def map_rows(
    kernel: Callable[..., Sequence[Operand]],
    rows: Sequence[Data | None],
    *shared: Any,
    fewest: int | None = None,
) -> list[Data]:
    """`kernel(*rows, *shared)` as new arrays, for a jitted kernel that returns a tuple.

    Axis 0 of `rows` and of every result counts the same rows. The kernel gets them as `Bits`
    (`None` stays `None`), padded with zeros to 16, 64, 256 or 1024 rows; more go in several
    steps, as do very wide rows. Where padding is dear, because rows are wide or `fewest` says so,
    the series starts lower, as at 4. A run of equal rows is computed once.
    If any of `rows` is on a card, they go in one step and the results stay there.
    """
    operands = [None if array is None else as_operand(array) for array in rows]
    dtypes: list[Any] = []

    def on_bits(tiles: list[Any]) -> list[Any]:
        given = [x and Bits(tile, x.dtype) for x, tile in zip(operands, tiles, strict=True)]
        parts = kernel(*given, *shared)
        dtypes[:] = [part.dtype for part in parts]
        return [part.array if isinstance(part, Bits) else part for part in parts]

    results = in_tiles(on_bits, [x and x.array for x in operands], fewest)
    return [
        (aligned_copy(x) if type(x) is np.ndarray and not x.flags.writeable else x).view(dtype)
        for x, dtype in zip(results, dtypes, strict=True)
    ]


def in_tiles(
    kernel: Callable[[list[Any]], Sequence[Any]],
    rows: Sequence[Any],
    fewest: int | None = None,
    *,
    loops: bool = False,
) -> list[Data]:
    """What `map_rows` does, on plain arrays. Its results may be read-only.

    A kernel that `loops` over its rows sums each in one order, whatever the tile.
    """
    shapes = tuple([array.shape for array in rows if array is not None])
    (alike, steps), count = _steps(shapes, fewest, loops), shapes[0][0]
    for array in rows:
        if array is not None and type(array) is not np.ndarray:
            size = bucket(count, steps[0][2], step=2)
            return resized(list(kernel(resized(rows, size))), count)
    if count > alike and (runs := equal_runs([x for x in rows if x is not None])):
        firsts = [x if x is None else x[runs[0]] for x in rows]
        return [repeated(part, runs[1]) for part in in_tiles(kernel, firsts, alike)]
    results: list[np.ndarray] = []
    for start, stop, size, zeros in steps:
        tiles = [x if x is None else zeros((size, *x.shape[1:]), x.dtype) for x in rows]
        for tile, array in zip(tiles, rows, strict=True):
            if tile is not None:
                tile[: stop - start] = array[start:stop]
        parts = [part[: stop - start] for part in map(np.asarray, kernel(tiles))]
        if stop - start == count:
            return parts
        results = results or [aligned_empty((count, *p.shape[1:]), p.dtype) for p in parts]
        for result, part in zip(results, parts, strict=True):
            result[start:stop] = part
    return results


def tile_bounds(rows: Sequence[np.ndarray]) -> list[tuple[int, int, int]]:
    """Where each step of `in_tiles` starts and stops, and how many rows it is padded to."""
    return [step[:3] for step in _steps(tuple(each.shape for each in rows), None, False)[1]]


def resized(arrays: Sequence[Data | None], count: int) -> Any:
    """Arrays on a card, cut or padded with zeros to `count` rows, by one small program."""
    if all(x is None or len(x) == count for x in arrays):
        return arrays
    return _resized(arrays, count)


@functools.partial(jax.jit, static_argnums=1)
def _resized(arrays: Sequence[Data | None], count: int) -> Any:
    def resize(x: jax.Array) -> jax.Array:
        return jnp.pad(x[:count], [(0, max(count - len(x), 0))] + [(0, 0)] * (x.ndim - 1))

    return jax.tree.map(resize, arrays)


@functools.lru_cache(maxsize=1024)
def _steps(
    shapes: tuple[tuple[int, ...], ...], fewest: int | None, loops: bool
) -> tuple[int, list[tuple[int, int, int, Any]]]:
    """The tile that equal rows shrink to, and the steps.

    Each step has its rows, how many they are padded to, and what allocates those.
    """
    count, width = shapes[0][0], max(math.prod(shape[1:]) for shape in shapes)
    step = min(_MOST_ROWS, max(_MOST_VALUES // width, 1))
    usual = 4 if 4 * width >= _ALIKE_VALUES else _FEWEST_ROWS
    fewest = 1 if width > _WIDE else fewest or usual
    steps = []
    for start in range(0, count, step):
        stop = min(start + step, count)
        size = min(bucket(stop - start, fewest), step)
        steps.append((start, stop, size, _aligned_zeros if size * width > _WIDE else np.zeros))
    if loops:
        return fewest, steps
    is_small = count * width <= _WIDE  # Computing it costs no more than comparing.
    return count if is_small else bucket(-(-_ALIKE_VALUES // width), fewest), steps


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """XLA copies what is not aligned, which matters only if it is large."""
    array = aligned_empty(shape, dtype)
    array.fill(0)
    return array


def as_operand(array: Data) -> Bits:
    """64-bit integers become int32, clipped so that an index out of range stays out of range."""
    if array.itemsize == 8:
        array = array.clip(-(2**31), 2**31 - 1).astype(np.int32)
    return Bits(array.view(f"u{array.itemsize}"), array.dtype)


def padded(array: np.ndarray, size: int) -> Bits:
    rows = as_operand(array)
    bits = _aligned_zeros((size, *array.shape[1:]), rows.array.dtype)
    bits[: len(array)] = rows.array
    return Bits(bits, rows.dtype)


def to_numpy(x: Operand) -> np.ndarray:
    return np.asarray(x.array).view(x.dtype) if isinstance(x, Bits) else np.asarray(x)


def looked_up(call: Call, slot: str, at: np.ndarray) -> Data:
    """The rows `at` of a table, which must have them. The rest of it is not touched."""
    return call.buffer(slot).data_rows(at, call.dim(slot, -1), call[slot].dtype.numpy)


def row_taint(call: Call, grid: tuple[int, ...], **slots: tuple[int, ...]) -> Taint | None:
    """Which of a `grid` of result rows, flattened, are computed from uninitialised memory.

    Each slot is cut into a grid of its own that broadcasts to that one; `()` suits a weight that
    every row uses. Absent slots are skipped.
    """
    found = None
    for slot, shape in slots.items():
        if part := taint(call, slot, rows=math.prod(shape)):
            rows = np.broadcast_to(part.rows.reshape(shape), grid).ravel()
            found = found.join(rows) if found else Taint(rows, part.origin)
    return found


def written(data: Data, poison: Taint | None) -> Write:
    """A whole output, cut into as many rows as `poison` has."""
    if poison is None:
        return data
    count = len(poison.rows)
    return Rows(np.arange(count), data.reshape(count, -1), poison)


def leading(data: Data, poison: Taint | None = None) -> Rows:
    """An output's first rows; the rest stay unwritten. `poison` may have more rows than `data`."""
    poison = poison and Taint(poison.rows[: len(data)], poison.origin)
    return Rows(np.arange(len(data)), data.reshape(len(data), math.prod(data.shape[1:])), poison)
