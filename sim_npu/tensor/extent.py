"""Which bytes of an allocation a view covers, when they need not be adjacent."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_EFFORT = 1 << 16
"""The candidates that NumPy may try for one overlap. Real layouts need a handful."""
_ANCHOR = np.zeros(1, np.uint8)

Runs = tuple[np.ndarray, int]
"""Where runs of bytes start, in any order, and the length that they share."""


class Extent(NamedTuple):
    offset: int
    nbytes: int
    """From the first byte to the last."""
    axes: tuple[tuple[int, int], ...] = ()
    """If there are gaps, the size and the stride in bytes of each axis of its bytes."""

    @classmethod
    def of(cls, offset: int, shape: Sequence[int], strides: Sequence[int], item: int) -> "Extent":
        """For a view with elements, whose offset and strides count items of `item` bytes."""
        axes = [(item, 1)]
        for stride, size in sorted(zip(strides, shape, strict=True)):
            inner, step = axes[-1]
            if stride * item == inner * step:
                axes[-1] = inner * size, step
            elif size > 1 and stride:
                axes.append((size, stride * item))
        span = 1 + sum((size - 1) * step for size, step in axes)
        return cls(offset * item, span, tuple(axes) if len(axes) > 1 else ())

    def overlaps(self, other: "Extent") -> bool:
        if not -other.nbytes < other.offset - self.offset < self.nbytes:
            return False
        if not (self.axes or other.axes):
            return True
        return self._interleaves(other)

    @functools.lru_cache(1024)  # noqa: B019, as an extent is a plain value.
    def _interleaves(self, other: "Extent") -> bool:
        try:
            return np.shares_memory(self._phantom(), other._phantom(), _EFFORT)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            (starts, length), (firsts, size) = self.runs(), other.runs()
            starts = np.sort(starts)
            begun = starts.searchsorted(firsts + size)
            return bool((starts.searchsorted(firsts - length, "right") < begun).any())

    def runs(self) -> Runs:
        (length, _), *axes = self.axes or [(self.nbytes, 1)]
        starts = np.array([self.offset], np.int64)
        for size, step in axes:
            starts = np.add.outer(starts, np.arange(size) * step).ravel()
        return starts, length

    def _phantom(self) -> np.ndarray:
        """An array with these addresses, and no memory behind it."""
        shape, strides = zip((2, self.offset), *(self.axes or [(self.nbytes, 1)]), strict=True)
        return np.lib.stride_tricks.as_strided(_ANCHOR, shape, strides)[1]


adjacent = functools.lru_cache(4096)(Extent)
"""The extent of so many bytes from an offset on."""
