"""A cache whose blocks lie apart, as when each page of a pool holds keys and then values."""

from typing import Any

import numpy as np

from sim_npu.kernels.core.bits import ALIGNMENT
from sim_npu.tensor.borrowed import BorrowedBuffer, Part
from sim_npu.tensor.buffer import reinterpret
from sim_npu.tensor.shadow import ShadowWindow


class SpacedBuffer(Part):
    """`blocks` runs of `size` bytes in `span`, `pitch` apart, which are addressed as if adjacent.

    Rows are read and written where they lie, and must not cross blocks. Reading it whole copies it.
    """

    def __init__(self, span: BorrowedBuffer, blocks: int, size: int, pitch: int) -> None:
        super().__init__(span.root, span.extent)
        self.nbytes, self._shadow = blocks * size, _SpacedShadow(span, size, pitch)
        is_regular = not (pitch % size or span.memory.ctypes.data % ALIGNMENT)
        self.span, self.step = span, pitch // size if is_regular else 0
        """The pitch in blocks, if that is a whole number and a kernel can read `span` in place."""
        self._blocks = np.ndarray((blocks, size), np.uint8, span.memory, strides=(pitch, 1))

    @property
    def shadow(self) -> ShadowWindow:  # type: ignore[override]
        return self._shadow

    def peek(self, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        return reinterpret(self._blocks, dtype, shape)

    def _row_view(self, row_bytes: int, at: np.ndarray) -> tuple[np.ndarray, Any]:
        rows = self._blocks.reshape(len(self._blocks), -1, row_bytes)
        return rows, np.divmod(at, rows.shape[1])


class _SpacedShadow(ShadowWindow):
    def __init__(self, span: BorrowedBuffer, size: int, pitch: int) -> None:
        super().__init__(span.root.shadow, span.offset, span.nbytes)
        self._size, self._pitch = size, pitch

    def _starts(self, unit: int, at: np.ndarray) -> np.ndarray:
        block, within = np.divmod(unit * at.astype(np.int64), self._size)
        return self._offset + block * self._pitch + within
