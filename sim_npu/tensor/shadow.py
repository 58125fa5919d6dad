"""Shadow memory: what the sanitizer knows about how each byte of a buffer came to be."""

import enum
import math

import numpy as np


class Mark(enum.IntFlag):
    WRITTEN = 0
    """By the user or by a kernel, in no particular layout."""
    POISON = 1
    """Never written, or computed from bytes that never were."""
    ND = 2
    """Written as part of an ND cache row."""
    NZ = 4


class Shadow:
    """One mark for each grain of a buffer.

    The grain starts as the whole buffer and shrinks only as far as writes require, so a pool that
    is written row by row costs a byte a row, and one that was uploaded costs nothing.
    """

    def __init__(self, nbytes: int, mark: Mark, origin: str = "") -> None:
        self._nbytes = max(nbytes, 1)
        self.allocated_at = origin
        """Where this buffer was allocated, if it started as poison."""
        self.origin = origin
        """Where the poison that last came into this buffer was allocated."""
        self.fill(mark)

    def fill(self, mark: int) -> None:
        self._grain = self._nbytes
        self._marks = np.array([mark], np.uint8)
        self.may_hold = int(mark)
        """Every mark that has been put anywhere: what is not in here needs no looking for."""

    def fill_start(self, nbytes: int, mark: int) -> None:
        if nbytes >= self._nbytes:
            self.fill(mark)
        elif nbytes:
            self.write(nbytes, np.zeros(1, int), mark)

    def write(self, unit: int, at: np.ndarray, marks: int | np.ndarray) -> None:
        """With the buffer cut into units of `unit` bytes, marks those `at` these indices."""
        column = np.asarray(marks, np.uint8).reshape(-1, 1)
        added = int(np.bitwise_or.reduce(column, axis=None))
        if added or self.may_hold:
            self._units(unit)[at] = column
            self.may_hold |= added

    def read(self, unit: int, at: np.ndarray) -> np.ndarray:
        """The union of the marks within each of these units."""
        if unit <= self._grain and self._grain % unit == 0:
            return self._marks[at // (self._grain // unit)]
        if len(self._marks) == 1:
            return np.full(at.shape, self._marks[0])
        return np.bitwise_or.reduce(self._units(unit)[at], axis=-1)

    def copy_from(self, source: "Shadow", nbytes: int) -> None:
        """Follows a copy of the leading `nbytes`."""
        nbytes = min(nbytes, source._nbytes, self._nbytes)
        if len(source._marks) == 1:
            self.fill_start(nbytes, source._marks[0])
        else:
            unit = math.gcd(source._grain, nbytes)
            at = np.arange(nbytes // unit)
            self.write(unit, at, source.read(unit, at))
        if source.may_hold & Mark.POISON:
            self.origin = source.origin

    def _units(self, unit: int) -> np.ndarray:
        """The marks as a view with one row a unit, refining the grain if a unit would split it."""
        grain = math.gcd(self._grain, unit)
        if grain != self._grain:
            self._marks, self._grain = np.repeat(self._marks, self._grain // grain), grain
        each = unit // grain
        return self._marks[: len(self._marks) // each * each].reshape(-1, each)
