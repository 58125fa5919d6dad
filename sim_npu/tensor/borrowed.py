"""Device memory that lies in someone else's host array, as a torch tensor's does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from sim_npu.kernels import Bits
from sim_npu.kernels.core.bits import ALIGNMENT
from sim_npu.tensor.buffer import POISON, Buffer, aligned_copy, bits_dtype, reinterpret
from sim_npu.tensor.extent import Extent
from sim_npu.tensor.lazy import SMALLEST, LazyMemory
from sim_npu.tensor.shadow import Mark, Shadow, ShadowWindow
from sim_npu.tensor.sparse_shadow import SparseShadow


def _flat_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class BorrowedBuffer(Buffer):
    """Kernels read `memory` where it lies, and writes go through NumPy.

    A donated program would never reach the owner. Writing is safe because it needs the kernel's
    result, so the kernel has finished reading by then.
    """

    lands_late = False
    _memory: np.ndarray | None = None
    parent: "BorrowedBuffer | None"

    def __init__(
        self, nbytes: int, find: Callable[[], np.ndarray], jax_device: Any = None, origin: str = ""
    ) -> None:
        """Most buffers are dropped before anything has asked `find` for their bytes."""
        Buffer.__init__(self, nbytes, jax_device, fill=0, origin=origin)
        self._find = find

    @classmethod
    def of(cls, array: np.ndarray, jax_device: Any = None) -> "BorrowedBuffer":
        return cls(array.nbytes, functools.partial(_flat_bytes, array), jax_device)

    @property
    def memory(self) -> np.ndarray:
        """Flat bytes."""
        if self._memory is None:
            self._memory = self._find()
        return self._memory

    @property
    def root(self) -> "BorrowedBuffer":
        return self.parent or self

    def part(self, extent: Extent) -> "BorrowedBuffer":
        """A buffer for some of these bytes, with any gaps between them."""
        return self if extent == self.extent else Part(self, extent)

    def peek(self, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        try:
            return np.ndarray(shape, dtype, self.memory if self._memory is None else self._memory)
        except TypeError:  # It has too few bytes.
            return reinterpret(self.memory, dtype, shape)

    def bits(self, dtype: np.dtype, shape: tuple[int, ...]) -> Bits:
        data = self.peek(bits_dtype(dtype), shape)
        if data.__array_interface__["data"][0] % ALIGNMENT:
            data = aligned_copy(data)
        if self.jax_device is not None and self.jax_device.platform == "cpu":
            return Bits(data, dtype)  # A jitted call takes it as it is, ten times sooner.
        return Bits(jax.device_put(data, self.jax_device, may_alias=True), dtype)

    def write(self, data: np.ndarray | Bits) -> None:
        array: Any = np.asarray(data.array) if type(data) is Bits else data
        if array.nbytes > self.nbytes:
            array = _flat_bytes(array)[: self.nbytes]
        np.ndarray(array.shape, array.dtype, self.memory)[...] = array
        if self.shadow.may_hold:
            self.shadow.fill_range(0, array.nbytes, Mark.WRITTEN)

    def _row_view(self, row_bytes: int, at: np.ndarray) -> tuple[np.ndarray, Any]:
        """The memory as rows, or as equal pieces of rows, and the index of those `at`."""
        return self.memory[: self.nbytes // row_bytes * row_bytes].reshape(-1, row_bytes), at

    def write_rows(
        self,
        at: np.ndarray,
        rows: np.ndarray,
        marks: int | np.ndarray = 0,
        *,
        pool: bool = False,
        shape: tuple[int, ...] = (),
    ) -> None:
        if len(at):
            data = _flat_bytes(rows).reshape(len(at), -1)
            view, index = self._row_view(data.shape[1], at)
            view[index] = data.reshape(-1, view.shape[-1])
            self.shadow.write(data.shape[1], at, marks)

    def read_rows(self, at: np.ndarray, width: int, dtype: np.dtype) -> np.ndarray:
        view, index = self._row_view(width * dtype.itemsize, at)
        return view[index].view(dtype).reshape(len(at), width)

    def poison(self) -> None:
        self.root._reset(self.offset, self.offset + self.nbytes, poison=True)
        self.shadow.fill(Mark.POISON)

    def zero(self) -> None:
        """Clears the bytes. Marking them as written is left to the caller."""
        self.root._reset(self.offset, self.offset + self.nbytes, poison=False)

    def _reset(self, start: int, stop: int, *, poison: bool) -> None:
        self.memory[start:stop] = POISON if poison else 0


class Part(BorrowedBuffer):
    """Some of an allocation's bytes. Its marks and uses are kept with the whole."""

    parent: BorrowedBuffer

    def __init__(self, whole: BorrowedBuffer, extent: Extent) -> None:
        self.parent, self.extent, self.jax_device = whole, extent, whole.jax_device
        self.offset, self.nbytes, _ = extent

    def _find(self) -> np.ndarray:
        return self.parent.memory[self.offset : self.offset + self.extent.nbytes]

    @property
    def shadow(self) -> Shadow:  # type: ignore[override]
        return ShadowWindow(self.parent.shadow, self.offset, self.nbytes)


class PooledBuffer(BorrowedBuffer):
    """It lies in a pool, where its lease says. Until it is written it counts as poison."""

    def __init__(self, nbytes: int, jax_device: Any, origin: str) -> None:
        Buffer.__init__(self, nbytes, jax_device, origin=origin)
        if nbytes >= SMALLEST:
            self.shadow = SparseShadow(nbytes, Mark.POISON, origin)

    def _find(self) -> np.ndarray:
        return self.lease.bytes[: self.nbytes]

    def _reset(self, start: int, stop: int, *, poison: bool) -> None:
        self.lease.clear(start, stop, poison=poison)


class LazyBuffer(BorrowedBuffer):
    """A large allocation. It and its shadow take host memory only where they are written."""

    def __init__(self, nbytes: int, jax_device: Any = None, *, origin: str = "") -> None:
        self._pages = pages = LazyMemory(nbytes)
        super().__init__(nbytes, lambda: pages.array, jax_device)
        self.shadow = SparseShadow(nbytes, Mark.WRITTEN, origin)

    def _reset(self, start: int, stop: int, *, poison: bool) -> None:
        self._pages.reset(start, stop, poison=poison)
