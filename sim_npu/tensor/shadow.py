"""Shadow memory: what the sanitizer knows about how each byte of a buffer came to be."""

import enum
import math
from typing import NamedTuple

import numpy as np

from sim_npu.tensor.footprint import as_units

_FEW_SPANS, _FEW_GRAINS = 16, 4096
_GRAINS_AT_ONCE = 1 << 16
"""Marking many spans together takes some hundred bytes for each grain."""


class Mark(enum.IntEnum):
    """Bits. `IntFlag` would cost ten Python calls for each test of one."""

    WRITTEN = 0
    """By the user or by a kernel, in no particular layout."""
    POISON = 1
    """Never written, or computed from bytes that never were."""
    ND = 2
    """Written as part of an ND cache row."""
    NZ = 4
    STALE = 8
    """Beside `POISON`: a cache row that its sequence has given up."""


_EVERY_MARK = list(np.frombuffer(bytes(range(256)), np.uint8)[:, None])
"""Read-only, and shared by all shadows of one mark."""


class Tables(NamedTuple):
    """A shadow's own arrays, for native code to read. They hold until the shadow next changes."""

    span: int
    marks: np.ndarray
    """One for each `span` bytes."""
    rows: np.ndarray | None = None
    """For each span, 0 if that mark holds, or else the row of `detail` that does."""
    grain: int = 0
    detail: np.ndarray | None = None
    """One mark for each `grain` bytes."""


def _pieces(starts: np.ndarray, unit: int) -> tuple[int, np.ndarray]:
    """These runs as units that line up with the buffer's start: their size and indices."""
    piece = int(np.gcd.reduce(starts, axis=None, initial=unit))
    return piece, (starts // piece)[..., None] + np.arange(unit // piece)


class Shadow:
    """One mark for each grain of a buffer.

    The grain starts as the whole buffer and shrinks only as far as writes require, so a pool that
    is written row by row costs a byte a row, and one that was uploaded costs nothing.
    """

    def __init__(self, nbytes: int, mark: int, origin: str = "") -> None:
        self._nbytes = nbytes or 1
        self.grain = self._nbytes
        """Marks change only at multiples of this many bytes."""
        self.allocated_at = origin
        """Where this buffer was allocated, if it started as poison."""
        self.origin = origin
        """Where the poison that last came into this buffer was allocated."""
        self._marks, self.may_hold = _EVERY_MARK[mark], int(mark)
        """Every mark that has been put anywhere: what is not in here needs no looking for."""

    def fill(self, mark: int) -> None:
        self.grain, self._marks, self.may_hold = self._nbytes, _EVERY_MARK[mark], int(mark)

    def is_all(self, mark: int) -> bool:
        """Whether nothing has changed since the whole buffer was given this mark."""
        return len(self._marks) == 1 and self._marks[0] == mark

    def tables(self) -> Tables:
        return Tables(self.grain, self._marks)

    def fill_range(self, start: int, stop: int, mark: int) -> None:
        if start == 0 and stop >= self._nbytes:
            self.fill(mark)
        elif start < stop and (mark or self.may_hold):
            unit = math.gcd(self.grain, start, stop)
            self._units(unit)[start // unit : stop // unit] = mark
            self.may_hold |= int(mark)
            if not mark and len(self._marks) <= _FEW_GRAINS and not self._marks.any():
                self.fill(mark)  # As when a weight is loaded in parts.

    def write(self, unit: int, at: np.ndarray, marks: int | np.ndarray) -> None:
        """With the buffer cut into units of `unit` bytes, marks those `at` these indices."""
        column = np.asarray(marks, np.uint8).reshape(-1, 1)
        added = int(np.bitwise_or.reduce(column, axis=None))
        if added or self.may_hold:
            self._units(unit)[at] = column
            self.may_hold |= added

    def read(self, unit: int, at: np.ndarray) -> np.ndarray:
        """The union of the marks within each of these units."""
        if unit <= self.grain and self.grain % unit == 0:
            return self._marks[at // (self.grain // unit)]
        if len(self._marks) == 1:
            return np.full(at.shape, self._marks[0])
        return np.bitwise_or.reduce(self._units(unit)[at], axis=-1)

    def write_runs(self, starts: np.ndarray, unit: int, marks: int | np.ndarray) -> None:
        """`write`, for runs of `unit` bytes that may start at any byte."""
        piece, pieces = _pieces(starts, unit)
        column = np.asarray(marks, np.uint8).reshape(-1, 1)
        self.write(piece, pieces.ravel(), np.broadcast_to(column, pieces.shape))

    def write_spans(self, starts: np.ndarray, stops: np.ndarray, mark: int) -> None:
        """`fill_range` for each, in bounded memory."""
        if len(starts) > _FEW_SPANS:
            grain = np.gcd.reduce(np.append(starts, stops), initial=self.grain)
            grains = (stops - starts) // grain
            short = np.flatnonzero(grains < _GRAINS_AT_ONCE)
            turns = grains[short].cumsum() // _GRAINS_AT_ONCE
            for some in filter(len, np.split(short, np.flatnonzero(np.diff(turns)) + 1)):
                self.write(*as_units(starts[some], stops[some]), mark)
            starts, stops = np.delete(starts, short), np.delete(stops, short)
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            self.fill_range(start, stop, mark)

    def read_runs(self, starts: np.ndarray, unit: int) -> np.ndarray:
        return np.bitwise_or.reduce(self.read(*_pieces(starts, unit)), axis=-1)

    def copy_from(self, source: "Shadow", nbytes: int) -> None:
        """Follows a copy of the leading `nbytes`."""
        nbytes = min(nbytes, source._nbytes, self._nbytes)
        if source.is_all(source._marks[0]):
            self.fill_range(0, nbytes, source._marks[0])
        else:
            unit = math.gcd(source.grain, nbytes)
            at = np.arange(nbytes // unit)
            self.write(unit, at, source.read(unit, at))
        if source.may_hold & Mark.POISON:
            self.origin = source.origin

    def _units(self, unit: int) -> np.ndarray:
        """The marks as a view with one row a unit, refining the grain if a unit would split it."""
        grain = math.gcd(self.grain, unit)
        if grain != self.grain or not self._marks.flags.writeable:
            self._marks, self.grain = np.repeat(self._marks, self.grain // grain), grain
        each = unit // grain
        return self._marks[: len(self._marks) // each * each].reshape(-1, each)


class ShadowWindow(Shadow):
    """The marks of a part of a buffer, kept in the shadow of the whole."""

    def __init__(self, whole: Shadow, offset: int, nbytes: int) -> None:
        self._whole, self._offset, self._nbytes = whole, offset, nbytes
        self.allocated_at = whole.allocated_at

    may_hold = property(lambda self: self._whole.may_hold)
    origin = property(
        lambda self: self._whole.origin, lambda self, value: setattr(self._whole, "origin", value)
    )

    def fill(self, mark: int) -> None:
        self.fill_range(0, self._nbytes, mark)

    def fill_range(self, start: int, stop: int, mark: int) -> None:
        self._whole.fill_range(self._offset + start, self._offset + min(stop, self._nbytes), mark)

    def write(self, unit: int, at: np.ndarray, marks: int | np.ndarray) -> None:
        self._whole.write_runs(self._starts(unit, at), unit, marks)

    def read(self, unit: int, at: np.ndarray) -> np.ndarray:
        return self._whole.read_runs(self._starts(unit, at), unit)

    def _starts(self, unit: int, at: np.ndarray) -> np.ndarray:
        """Where these units start in the whole."""
        return self._offset + unit * at.astype(np.int64)
