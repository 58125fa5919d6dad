"""Runs of equal rows. A dummy run feeds a model one token many times over."""

from collections.abc import Sequence

import numpy as np

from sim_npu import _shortcuts


def equal_runs(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
    """Where each run of rows starts that are equal bit for bit in every array, and its length.

    There is none unless that halves the rows. Real data is told from two rows in the middle.
    """
    count = len(arrays[0])
    if count < 2 or not _shortcuts.equal_rows:
        return None
    for array in arrays:
        if array[count // 2 - 1].tobytes() != array[count // 2].tobytes():
            return None
    begins = np.zeros(count, bool)
    for array in arrays:
        flat = np.ascontiguousarray(array).reshape(count, -1).view(np.uint8)
        words = flat if flat.shape[1] % 8 else flat.view(np.uint64)
        if np.count_nonzero(differs := words[1:] != words[:-1]):
            begins[1:] |= differs.any(axis=1)
    begins[0] = True
    if len(firsts := begins.nonzero()[0]) == 1:
        return firsts, np.array([count])
    return (firsts, np.diff(firsts, append=count)) if 2 * len(firsts) <= count else None


def repeated(rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each row so many times. It may be a read-only view."""
    if len(counts) == 1:
        return np.broadcast_to(rows, (counts[0], *rows.shape[1:]))
    return rows.repeat(counts, axis=0)
