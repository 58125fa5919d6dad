"""Which bytes of an allocation a task touches, when that depends on indices."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial

import numpy as np

from sim_npu.tensor.extent import Extent, Runs

Spans = tuple[np.ndarray, np.ndarray]
"""The starts and stops of runs of bytes."""


def _rows(extent: Extent, unit: int, at: Callable[[], np.ndarray]) -> Runs:
    starts = at().astype(np.int64).ravel() * unit
    if extent.axes:  # Blocks that lie apart, and are addressed as if adjacent.
        (size, _), (_, pitch) = extent.axes
        starts = starts // size * pitch + starts % size
    return extent.offset + starts, unit


def joined(starts: np.ndarray, stops: np.ndarray, gaps: np.ndarray) -> Spans:
    """Makes each run one with the next, unless `gaps` says that they lie apart."""
    if not gaps.any():
        return starts[:1].copy(), stops[-1:].copy()
    return starts[np.append(True, gaps)], stops[np.append(gaps, True)]


def merged(*parts: Spans) -> Spans:
    """In order, with those that touch made one."""
    starts, stops = map(np.concatenate, zip(*parts, strict=True))
    if (starts[1:] > stops[:-1]).all():
        return starts, stops
    order = np.argsort(starts)
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    return joined(starts, stops, starts[1:] > stops[:-1])


def as_units(starts: np.ndarray, stops: np.ndarray) -> tuple[int, np.ndarray]:
    """The same bytes in aligned units of one size: that size, and their indices."""
    unit = int(np.gcd.reduce(np.concatenate((starts, stops)))) or 1
    counts = (stops - starts) // unit
    return unit, np.arange(counts.sum()) + np.repeat(stops // unit - counts.cumsum(), counts)


class Footprint:
    """Its runs are worked out only if another stream uses the same tensor in no set order.

    So `find` keeps copies of the indices, and no buffer. `indices` is how many those are.
    It gives the runs' starts, and their one length or a length for each.
    """

    def __init__(
        self, find: Callable[[], tuple[np.ndarray, int | np.ndarray]], indices: int = 0
    ) -> None:
        self._find, self.indices = find, indices

    @classmethod
    def whole(cls, extent: Extent) -> "Footprint":
        return cls(extent.runs)

    @classmethod
    def of(cls, starts: np.ndarray, stops: np.ndarray) -> "Footprint":
        return cls(lambda: (starts, stops - starts), len(starts))

    @classmethod
    def rows(
        cls, extent: Extent, unit: int, at: Callable[[], np.ndarray], indices: int
    ) -> "Footprint":
        """With the buffer of this extent cut into rows of `unit` bytes, those `at` gives."""
        return cls(partial(_rows, extent, unit, at), indices)

    @classmethod
    def union(cls, parts: Iterable["Footprint"], most: int) -> "Footprint | None":
        """It keeps none of their indices. There is none if it would have over `most` runs."""
        starts = stops = np.zeros(0, np.int64)
        for part in parts:
            starts, stops = merged((starts, stops), part.spans)
            if len(starts) > most:
                return None
        return cls.of(starts, stops)

    @cached_property
    def spans(self) -> Spans:
        starts, lengths = self._find()
        return merged((np.ravel(starts), np.ravel(starts + lengths)))

    def units(self) -> tuple[int, np.ndarray]:
        return as_units(*self.spans)

    def meets(self, other: "Footprint") -> bool:
        (starts, stops), (firsts, ends) = self.spans, other.spans
        return bool((stops.searchsorted(firsts, "right") < starts.searchsorted(ends)).any())

    def covers(self, other: "Footprint") -> bool:
        (starts, stops), (firsts, ends) = self.spans, other.spans
        return bool((stops.searchsorted(ends) < starts.searchsorted(firsts, "right")).all())
