"""The FRACTAL_NZ layout: a matrix cut into column strips of 32 bytes, stored strip by strip."""

import math
from typing import Any

import numpy as np

from sim_npu.tensor.buffer import Data
from sim_npu.tensor.codes import DType
from sim_npu.tensor.desc import align_up

_STRIPS = {DType.FLOAT16: 16, DType.BF16: 16, DType.INT8: 32}
_ROWS = 16


def nz_strip(dtype: Any) -> int:
    """How many elements wide a strip is."""
    dtype = DType.of(dtype)
    if dtype not in _STRIPS:
        raise ValueError(f"NZ is defined for float16, bf16 and int8, got {dtype}. Cast first.")
    return _STRIPS[dtype]


def nz_shape(shape: tuple[int, ...], dtype: Any) -> tuple[int, int, int, int]:
    """The physical shape `[batch, strips, rows, strip width]` of ND matrices `[..., M, N]`."""
    if len(shape) < 2 or min(shape) < 0:
        raise ValueError(f"NZ needs a matrix or a batch of them, got shape {list(shape)}.")
    *batch, rows, columns = shape
    strip = nz_strip(dtype)
    return math.prod(map(int, batch)), -(-columns // strip), align_up(rows, _ROWS), strip


def to_nz(array: Any) -> np.ndarray:
    """ND matrices `[..., M, N]` in NZ layout, padded with zeros."""
    array = np.asarray(array)
    return np.ascontiguousarray(into_strips(array, nz_shape(array.shape, array.dtype)))


def into_strips(array: Data, shape: tuple[int, int, int, int]) -> Data:
    """What `to_nz` does, given the `nz_shape`, for a JAX array too."""
    (batch, strips, rows, strip), (m, n) = shape, array.shape[-2:]
    padding = (0, 0), (0, rows - m), (0, strips * strip - n)
    padded = array.__array_namespace__().pad(array.reshape(batch, m, n), padding)
    return padded.reshape(batch, rows, strips, strip).swapaxes(1, 2)


def from_nz(array: Any, rows: int | None = None, columns: int | None = None) -> np.ndarray:
    """NZ `[B, strips, rows, strip width]` as ND `[B, rows, columns]`; by default, uncropped.

    It also takes the five-axis form `[B, strips, rows / 16, 16, strip width]` of the same bytes.
    """
    array = np.asarray(array)
    if array.ndim == 5 and array.shape[3] == _ROWS:
        array = array.reshape(*array.shape[:2], array.shape[2] * _ROWS, array.shape[4])
    if array.ndim != 4:
        raise ValueError(
            f"An NZ array has rank 4, or 5 with tiles of {_ROWS} rows, got shape "
            f"{list(array.shape)}. Reshape it to nz_shape(shape, dtype)."
        )
    return out_of_strips(array, rows, columns).copy()


def out_of_strips(array: Data, rows: int | None, columns: int | None) -> Data:
    """What `from_nz` does at rank 4, for a JAX array too. It may give a view."""
    batch, strips, height, strip = array.shape
    if not (0 <= (rows or 0) <= height and 0 <= (columns or 0) <= strips * strip):
        raise ValueError(f"Cannot crop {height} x {strips * strip} to {rows} x {columns}.")
    return array.swapaxes(1, 2).reshape(batch, height, strips * strip)[:, :rows, :columns]


def cache_to_nz(cache: Any) -> np.ndarray:
    """A paged cache `[blocks, block size, heads, width]` in NZ layout, block by block."""
    cache = np.asarray(cache)
    if cache.ndim != 4:
        raise ValueError(f"A paged cache has rank 4, got shape {list(cache.shape)}.")
    blocks, size, heads, width = cache.shape
    return to_nz(cache.reshape(blocks, size, heads * width))


def cache_from_nz(
    cache: Any, heads: int = 1, *, block_size: int | None = None, width: int | None = None
) -> np.ndarray:
    """The inverse of `cache_to_nz`.

    Padding cannot be told from data, so give `block_size` unless it is a multiple of 16, and
    `width` unless `heads * width` fills whole strips.
    """
    rows = from_nz(cache, block_size, None if width is None else heads * width)
    if heads < 1 or rows.shape[2] % heads:
        raise ValueError(
            f"Cannot split {rows.shape[2]} columns into {heads} heads. "
            "Pass the heads and width of the ND cache."
        )
    return rows.reshape(*rows.shape[:2], heads, rows.shape[2] // heads)
