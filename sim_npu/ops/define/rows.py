"""Running a kernel whose rows are independent, so that any row count compiles few programs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sim_npu.gate import Call
from sim_npu.kernels import Bits
from sim_npu.kernels.core.bits import Operand, aligned_empty
from sim_npu.ops.define.poison import taint
from sim_npu.ops.define.protocol import Rows, Taint, Write
from sim_npu.tensor.buffer import bucket

_FEWEST_ROWS, _MOST_ROWS = 16, 1024
_WIDE, _MOST_VALUES = 1 << 15, 1 << 22


def map_rows(
    kernel: Callable[..., Sequence[Operand]],
    rows: Sequence[np.ndarray | None],
    *shared: Any,
    fewest: int = _FEWEST_ROWS,
) -> list[np.ndarray]:
    """`kernel(*rows, *shared)` as new NumPy arrays, for a jitted kernel that returns a tuple.

    Axis 0 of `rows` and of every result counts the same rows. The kernel gets them as `Bits`
    (`None` stays `None`), padded with zeros to 16, 64, 256 or 1024 rows; more go in several
    steps, as do very wide rows. Where padding is dear, because rows are wide or `fewest` says so,
    the series starts lower.
    """
    given = [array for array in rows if array is not None]
    count, width = len(given[0]), max(math.prod(array.shape[1:]) for array in given)
    step = min(_MOST_ROWS, max(_MOST_VALUES // width, 1))
    fewest = 1 if width > _WIDE else fewest
    results: list[np.ndarray] = []
    for start in range(0, count, step):
        stop = min(start + step, count)
        size = min(bucket(stop - start, fewest), step)
        tiles = (None if array is None else padded(array[start:stop], size) for array in rows)
        parts = [to_numpy(part) for part in kernel(*tiles, *shared)]
        results = results or [aligned_empty((count, *p.shape[1:]), p.dtype) for p in parts]
        for result, part in zip(results, parts, strict=True):
            result[start:stop] = part[: stop - start]
    return results


def as_operand(array: np.ndarray) -> Bits:
    """64-bit integers become int32, clipped so that an index out of range stays out of range."""
    if array.itemsize == 8:
        array = array.clip(-(2**31), 2**31 - 1).astype(np.int32)
    return Bits(array.view(f"u{array.itemsize}"), array.dtype)


def padded(array: np.ndarray, size: int) -> Bits:
    rows = as_operand(array)
    bits = aligned_empty((size, *array.shape[1:]), rows.array.dtype)
    bits[: len(array)], bits[len(array) :] = rows.array, 0
    return Bits(bits, rows.dtype)


def to_numpy(x: Operand) -> np.ndarray:
    return np.asarray(x.array).view(x.dtype) if isinstance(x, Bits) else np.asarray(x)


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


def written(data: np.ndarray, poison: Taint | None) -> Write:
    """A whole output, cut into as many rows as `poison` has."""
    if poison is None:
        return data
    count = len(poison.rows)
    return Rows(np.arange(count), data.reshape(count, -1), poison)


def leading(data: np.ndarray, poison: Taint | None = None) -> Rows:
    """An output's first rows; the rest stay unwritten. `poison` may have more rows than `data`."""
    poison = poison and Taint(poison.rows[: len(data)], poison.origin)
    return Rows(np.arange(len(data)), data.reshape(len(data), math.prod(data.shape[1:])), poison)
