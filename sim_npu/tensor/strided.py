"""A pool with gaps along any of its axes but the last, as when its rows are padded."""

import math

import numpy as np

from sim_npu.tensor.borrowed import BorrowedBuffer, Part
from sim_npu.tensor.buffer import reinterpret
from sim_npu.tensor.footprint import Footprint
from sim_npu.tensor.shadow import ShadowWindow


class StridedBuffer(Part):
    """The bytes of `span` with this shape and these strides, which are addressed as if adjacent.

    The last axis counts the bytes of a run. Rows are read and written where they lie, and reading
    it whole copies it. It has no other way to be written.
    """

    def __init__(self, span: BorrowedBuffer, shape: tuple[int, ...], strides: tuple[int, ...]):
        super().__init__(span.root, span.extent)
        self.nbytes, self._shadow = math.prod(shape), _StridedShadow(span, shape, strides)
        self._runs = np.ndarray(shape, np.uint8, span.memory, strides=strides)

    @property
    def shadow(self) -> ShadowWindow:  # type: ignore[override]
        return self._shadow

    def peek(self, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        return reinterpret(self._runs, dtype, shape)

    def footprint(self, unit: int, at: np.ndarray) -> Footprint:
        starts, piece = self._shadow.pieces(unit, at)
        return Footprint(lambda: (starts, piece), starts.size)

    def _row_view(
        self, row_bytes: int, at: np.ndarray
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        *outer, run = self._runs.shape
        view = self._runs.reshape(*outer, -1, piece := math.gcd(run, row_bytes))
        return view, np.unravel_index(_cut(row_bytes, piece, at).ravel(), view.shape[:-1])


def _cut(unit: int, piece: int, at: np.ndarray) -> np.ndarray:
    """The indices of the pieces that make these units, along a new last axis."""
    return at.astype(np.int64)[..., None] * (unit // piece) + np.arange(unit // piece)


class _StridedShadow(ShadowWindow):
    def __init__(self, span: BorrowedBuffer, shape: tuple[int, ...], strides: tuple[int, ...]):
        super().__init__(span.root.shadow, span.offset, span.nbytes)
        self._shape, self._strides = shape, strides

    def pieces(self, unit: int, at: np.ndarray) -> tuple[np.ndarray, int]:
        """Cuts units so that no piece spans a gap. Returns their starts in the whole, and size."""
        piece = math.gcd(self._shape[-1], unit)
        places = np.unravel_index(_cut(unit, piece, at) * piece, self._shape)
        return self._offset + np.stack(places, -1) @ self._strides, piece

    def write(self, unit: int, at: np.ndarray, marks: int | np.ndarray) -> None:
        starts, piece = self.pieces(unit, at)
        each = np.broadcast_to(np.reshape(marks, (-1, 1)), starts.shape)
        self._whole.write_runs(starts.ravel(), piece, each.ravel())

    def read(self, unit: int, at: np.ndarray) -> np.ndarray:
        return np.bitwise_or.reduce(self._whole.read_runs(*self.pieces(unit, at)), axis=-1)
