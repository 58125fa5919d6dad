"""Which bytes of an allocation a task touches, when that depends on indices."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from sim_npu.tensor.extent import Extent

Runs = tuple[np.ndarray, int]
"""Where runs of bytes start, in any order, and the length that they share."""


def runs_of(extent: Extent) -> Runs:
    (length, _), *axes = extent.axes or [(extent.nbytes, 1)]
    starts = np.array([extent.offset], np.int64)
    for size, step in axes:
        starts = np.add.outer(starts, np.arange(size) * step).ravel()
    return starts, length


def _rows(extent: Extent, unit: int, at: Callable[[], np.ndarray]) -> Runs:
    starts = at().astype(np.int64).ravel() * unit
    if extent.axes:  # Blocks that lie apart, and are addressed as if adjacent.
        (size, _), (_, pitch) = extent.axes
        starts = starts // size * pitch + starts % size
    return extent.offset + starts, unit


class Footprint:
    """Its runs are worked out only if another stream uses the same tensor in no set order.

    So `find` keeps copies of the indices, and no buffer. `indices` is how many those are.
    """

    def __init__(self, find: Callable[[], Runs], indices: int = 0) -> None:
        self._find, self.indices = find, indices

    @classmethod
    def whole(cls, extent: Extent) -> "Footprint":
        return cls(partial(runs_of, extent))

    @classmethod
    def rows(
        cls, extent: Extent, unit: int, at: Callable[[], np.ndarray], indices: int
    ) -> "Footprint":
        """With the buffer of this extent cut into rows of `unit` bytes, those `at` gives."""
        return cls(partial(_rows, extent, unit, at), indices)

    @cached_property
    def _spans(self) -> tuple[np.ndarray, np.ndarray]:
        """The starts and stops of the runs, in order, with those that touch made one."""
        starts, length = self._find()
        starts = np.sort(starts, axis=None)
        apart = np.flatnonzero(np.diff(starts) > length)
        firsts, lasts = (starts[:1], starts[apart + 1]), (starts[apart], starts[-1:])
        return np.concatenate(firsts), np.concatenate(lasts) + length

    def meets(self, other: "Footprint") -> bool:
        (starts, stops), (firsts, ends) = self._spans, other._spans
        return bool((stops.searchsorted(firsts, "right") < starts.searchsorted(ends)).any())

    def covers(self, other: "Footprint") -> bool:
        (starts, stops), (firsts, ends) = self._spans, other._spans
        return bool((stops.searchsorted(ends) < starts.searchsorted(firsts, "right")).all())
