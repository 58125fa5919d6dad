"""Device memory: bytes without a type, held as a JAX array of raw bits."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from sim_npu.errors import Check
from sim_npu.kernels import Bits
from sim_npu.kernels.core.bits import aligned_empty
from sim_npu.kernels.core.programs import make_room
from sim_npu.kernels.core.rows import put_rows
from sim_npu.tensor.extent import adjacent
from sim_npu.tensor.footprint import Footprint
from sim_npu.tensor.shadow import Mark, Shadow

USE_AFTER_FREE = Check(
    "memory.use-after-free", "error", "A freed buffer is used.", "Free it after its last use."
)
POISON = 0xFF
"""The byte that fills fresh memory: NaN in every float type, -1 in every signed integer."""

Data = Any
"""A NumPy array, or a JAX array if the values are on a card."""

_SMALLEST_POOL = 256 << 10  # Copying less than this costs no more than dispatching a program.
_MOST_ON_HOST = 4 << 20
"""A result of up to this size is often read only by the host, and so is uploaded on demand."""
_addresses = itertools.count(0x1200_0000_0000, 1 << 40)


def bucket(size: int, smallest: int = 1, step: int = 4) -> int:
    """The first of `smallest`, `smallest * step`, ... that holds `size`, to compile for."""
    while smallest < size:
        smallest *= step
    return smallest


@functools.cache
def bits_dtype(dtype: np.dtype) -> np.dtype:
    """The unsigned type that holds `dtype`. Wider elements take several, so x64 can stay off."""
    return np.dtype(f"uint{8 * min(dtype.itemsize, 4)}")


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    np.copyto(copy, array)
    return copy


def detached(data: Data) -> Data:
    """The same values, safe from later writes. A JAX array from `Buffer.data` is so already."""
    return aligned_copy(data) if isinstance(data, np.ndarray) else data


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

    parent: "Buffer | None" = None
    """The whole allocation, if this is a part of one."""
    offset = 0
    """Where this buffer starts within its `root`."""
    owner: Any = None
    """The device memory that this is counted in, if any."""
    lands_late = True
    """Whether a write may still be under way when its task has ended."""
    lease: Any = None
    """Its place in the caching allocator, if it came from there."""
    shared: Any = None
    """What keeps it equal to other processes' memory, if they share it."""
    last_run: object = None
    freed_at: str | None = None
    holder: Callable[[], object] | None = None
    """A weak reference to what the caller got when allocating this, if it is the caller's."""
    _device: jax.Array | None = None
    _host: np.ndarray | None = None
    """What the host has written, if it is small or no kernel has needed it yet."""
    _bits: tuple[object, Bits] | None = None
    """The last view that a kernel took of the whole."""

    def __init__(
        self, nbytes: int, jax_device: Any = None, *, fill: int = POISON, origin: str = ""
    ) -> None:
        self.nbytes, self.jax_device, self._fill = nbytes, jax_device, fill
        self.shadow = Shadow(nbytes, Mark.POISON if fill == POISON else Mark.WRITTEN, origin)
        self.extent = adjacent(0, nbytes)
        self.uses: dict[Any, Any] = {}
        """The race detector's notes, on the `root`."""

    @property
    def _array(self) -> jax.Array | None:
        if self._device is None and self._host is not None:
            self._device = jax.device_put(self._host, self.jax_device)
            self._host = self._host if self.nbytes < _SMALLEST_POOL else None
        return self._device

    @_array.setter
    def _array(self, array: jax.Array | None) -> None:
        self._device, self._host, self._bits = array, None, None

    @functools.cached_property
    def address(self) -> int:
        return self.parent.address + self.offset if self.parent else next(_addresses)

    def __repr__(self) -> str:
        return f"Buffer({self.nbytes} bytes at {self.address:#x})"

    @property
    def root(self) -> "Buffer":
        return self.parent or self

    def overlaps(self, other: "Buffer") -> bool:
        return self.root is other.root and self.extent.overlaps(other.extent)

    def footprint(self, unit: int, at: np.ndarray) -> Footprint:
        """With the buffer cut into rows of `unit` bytes, those `at`, which must not change."""
        return Footprint.rows(self.extent, unit, lambda: at, at.size)

    def is_dropped(self) -> bool:
        """Whether the caller has let go, so that only a recording can be keeping this alive."""
        return self.holder is not None and self.holder() is None

    def peek(self, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        """The contents as a read-only array. It may be a view: drop it before the next write."""
        if self._host is not None:
            return reinterpret(self._host, dtype, shape)
        if self._device is None:
            filled = aligned_empty((math.prod(shape) * dtype.itemsize,), np.uint8)
            filled.fill(self._fill)
            return filled.view(dtype).reshape(shape)
        return reinterpret(np.asarray(self._device), dtype, shape)

    def bits(self, dtype: np.dtype, shape: tuple[int, ...]) -> Bits:
        """The contents as a kernel argument, with no copy unless the view has changed."""
        if self._bits and self._bits[0] == (dtype, shape):
            return self._bits[1]
        held, wanted = self._array, bits_dtype(dtype)
        if held is None or held.shape != shape or held.dtype != wanted:
            data = self.peek(wanted, shape)
            held = jax.device_put(data if held is None else aligned_copy(data), self.jax_device)
            if held.nbytes == self.nbytes:
                self._array = held
        bits = Bits(held, dtype)
        self._bits = ((dtype, shape), bits) if held is self._device else None
        return bits

    def data(self, dtype: np.dtype, shape: tuple[int, ...]) -> Data:
        """The contents where they lie: as `peek` gives them, unless they are on a card."""
        return self.peek(dtype, shape)

    def data_rows(self, at: np.ndarray, width: int, dtype: np.dtype) -> Data:
        """The same for `read_rows`."""
        return self.read_rows(at, width, dtype)

    def nearest(self, dtype: np.dtype, shape: tuple[int, ...]) -> Data:
        """As `data`, but the host's own copy if it has one, which spares a wait for the card."""
        return self.peek(dtype, shape) if self._host is not None else self.data(dtype, shape)

    def write(self, data: Data | Bits) -> None:
        """Overwrites the leading bytes. The buffer takes `data` over: do not change it later."""
        array = data.array if isinstance(data, Bits) else data
        written = math.prod(array.shape) * array.dtype.itemsize
        self.shadow.fill_range(0, written, Mark.WRITTEN)
        if isinstance(data, Bits):
            if isinstance(data.array, jax.Array) and written == self.nbytes:
                self._array = data.array
                return
            data = np.asarray(data.array)
        if data.nbytes != self.nbytes:
            whole = aligned_copy(self.peek(np.dtype(np.uint8), (self.nbytes,)))
            part = np.ascontiguousarray(data).reshape(-1).view(np.uint8)[: self.nbytes]
            whole[: part.size] = part
            data = whole
        self._take(np.ascontiguousarray(data).view(bits_dtype(data.dtype)))

    def _take(self, bits: np.ndarray) -> None:
        if self.nbytes > _MOST_ON_HOST:
            self._array = jax.device_put(bits, self.jax_device)
        else:
            self._array, self._host = None, bits
            bits.flags.writeable = False

    def write_rows(
        self,
        at: np.ndarray,
        rows: Data,
        marks: int | np.ndarray = 0,
        *,
        pool: bool = False,
        shape: tuple[int, ...] = (),
    ) -> None:
        """With the buffer viewed as rows like those of `rows`, replaces those `at`.

        A `pool` is written in place, in time proportional to the rows. That takes a program for
        each shape, so other buffers, which come in many shapes, are merged on the host.
        `shape` is how kernels are expected to view the buffer; a fresh pool is laid out so.
        """
        if not len(at):
            return
        data = np.ascontiguousarray(rows).reshape(len(at), -1).view(bits_dtype(rows.dtype))
        width = data.shape[1]
        count, spare = divmod(self.nbytes, width * data.itemsize)
        if pool and self.nbytes >= _SMALLEST_POOL and not spare and count < 2**31:
            extra = bucket(len(at), 16) - len(at)
            padded = np.pad(at, (0, extra), constant_values=count).astype(np.int32)
            held = self._held(data.dtype, shape)
            make_room(put_rows, held.shape)
            self._array = put_rows(held, padded, np.pad(data, ((0, extra), (0, 0))))
        else:
            whole = aligned_copy(self.peek(np.dtype(np.uint8), (self.nbytes,)))
            whole[: self.nbytes - spare].view(data.dtype).reshape(count, width)[at] = data
            self._take(whole)
        self.shadow.write(width * data.itemsize, at, marks)

    def read_rows(self, at: np.ndarray, width: int, dtype: np.dtype) -> np.ndarray:
        """A copy of the rows `at` these indices, with the buffer viewed as `width` columns."""
        if self._device is None and self._host is None:
            return self.peek(dtype, (len(at), width))
        count = self.nbytes // (width * dtype.itemsize)
        rows = aligned_empty((len(at), width), dtype)  # Which a kernel takes without a copy.
        return np.take(self.peek(dtype, (count, width)), at, 0, rows, "clip")

    def _held(self, bits: np.dtype, shape: tuple[int, ...]) -> jax.Array:
        """The whole buffer as this unsigned type, in whatever shape spares a copy."""
        if self._array is not None and self._array.dtype == bits:
            return self._array
        size = self.nbytes // bits.itemsize
        return self.bits(bits, shape if math.prod(shape) == size else (size,)).array

    def poison(self) -> None:
        """Makes every byte undefined again."""
        self._array, self._fill = None, POISON
        self.shadow.fill(Mark.POISON)

    def wait(self) -> None:
        """Blocks until the last write has landed."""
        if self._device is not None:
            self._device.block_until_ready()
