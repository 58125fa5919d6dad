"""Device memory: bytes without a type, held as a JAX array of raw bits."""

import itertools
import math
from typing import Any

import jax
import numpy as np

from sim_npu.kernels import Bits

POISON = 0xFF
"""The byte that fills fresh memory: NaN in every float type, -1 in every signed integer."""

ALIGNMENT = 64
_addresses = itertools.count(0x1200_0000_0000, 1 << 40)


def _bits_dtype(dtype: np.dtype) -> np.dtype:
    """The unsigned type that holds `dtype`. Wider elements take several, so x64 can stay off."""
    return np.dtype(f"uint{8 * min(dtype.itemsize, 4)}")


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An uninitialised array that XLA's CPU back end can use where it lies."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    np.copyto(copy, array)
    return copy


def reinterpret(array: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """The leading bytes of `array` as another dtype and shape; poison where they run out."""
    if array.shape == shape and array.dtype.itemsize == dtype.itemsize:
        return array.view(dtype)
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    size = math.prod(shape) * dtype.itemsize
    if size > data.size:
        data = np.pad(data, (0, size - data.size), constant_values=POISON)
    return data[:size].view(dtype).reshape(shape)


class Buffer:
    """A block of device memory. Every tensor that holds it sees every write.

    It takes host memory only once it is written or read; until then every byte is `fill`.
    """

    def __init__(self, nbytes: int, jax_device: Any = None, *, fill: int = POISON) -> None:
        self.nbytes = nbytes
        self.address = next(_addresses)
        self.jax_device = jax_device
        self._fill = fill
        self._array: jax.Array | None = None

    def __repr__(self) -> str:
        return f"Buffer({self.nbytes} bytes at {self.address:#x})"

    def peek(self, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        """The contents as a read-only array. It may be a view: drop it before the next write."""
        if self._array is None:
            filled = np.full(math.prod(shape) * dtype.itemsize, self._fill, np.uint8)
            return filled.view(dtype).reshape(shape)
        return reinterpret(np.asarray(self._array), dtype, shape)

    def bits(self, dtype: np.dtype, shape: tuple[int, ...]) -> Bits:
        """The contents as a kernel argument, with no copy unless the view has changed."""
        held, wanted = self._array, _bits_dtype(dtype)
        if held is None or held.shape != shape or held.dtype != wanted:
            held = jax.device_put(aligned_copy(self.peek(wanted, shape)), self.jax_device)
            if held.nbytes == self.nbytes:
                self._array = held
        return Bits(held, dtype)

    def write(self, data: np.ndarray | Bits) -> None:
        """Overwrites the leading bytes. The buffer takes `data` over: do not change it later."""
        if isinstance(data, Bits):
            if isinstance(data.array, jax.Array) and data.array.nbytes == self.nbytes:
                self._array = data.array
                return
            data = np.asarray(data.array)
        if data.nbytes != self.nbytes:
            whole = aligned_copy(self.peek(np.dtype(np.uint8), (self.nbytes,)))
            part = np.ascontiguousarray(data).reshape(-1).view(np.uint8)[: self.nbytes]
            whole[: part.size] = part
            data = whole
        bits = np.ascontiguousarray(data).view(_bits_dtype(data.dtype))
        self._array = jax.device_put(bits, self.jax_device)

    def write_rows(self, index: np.ndarray, rows: np.ndarray) -> None:
        """With the buffer viewed as rows as wide as those of `rows`, replaces the indexed ones."""
        if not len(index):
            return
        data = np.ascontiguousarray(rows).reshape(len(index), -1).view(np.uint8)
        whole = aligned_copy(self.peek(np.dtype(np.uint8), (self.nbytes,)))
        width = data.shape[1]
        whole[: self.nbytes // width * width].reshape(-1, width)[index] = data
        self.write(whole)

    def poison(self) -> None:
        """Makes every byte undefined again."""
        self._array, self._fill = None, POISON

    def wait(self) -> None:
        """Blocks until the last write has landed."""
        if self._array is not None:
            self._array.block_until_ready()
