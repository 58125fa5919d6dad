"""The two halves of a low-rank adapter, one row at a time."""

from collections.abc import Iterator

import numpy as np


def _adapted(
    weight: np.ndarray, indices: np.ndarray, counts: np.ndarray | None
) -> Iterator[tuple[int, np.ndarray]]:
    """Each row that has an adapter, with that adapter's `[out, in]` matrix."""
    row = 0
    for run, index in enumerate(indices.ravel()):
        for _ in range(1 if counts is None else counts.ravel()[run]):
            if index >= 0:
                yield row, weight[index].reshape(weight.shape[-2:]).astype(np.float64)
            row += 1


def shrink(
    x: np.ndarray,
    weight: np.ndarray,
    indices: np.ndarray,
    counts: np.ndarray | None,
    y: np.ndarray,
    scale: float,
) -> np.ndarray:
    """`y`, in which each row that has an adapter is replaced."""
    y = y.astype(np.float64)
    for row, matrix in _adapted(weight, indices, counts):
        y[row] = scale * (matrix @ x[row].astype(np.float64))
    return y


def expand(
    x: np.ndarray,
    weight: np.ndarray,
    indices: np.ndarray,
    counts: np.ndarray | None,
    y: np.ndarray,
    offset: int,
) -> np.ndarray:
    """`y`, in which each row that has an adapter is added to, from column `offset` on."""
    y = y.astype(np.float64)
    for row, matrix in _adapted(weight, indices, counts):
        y[row, offset : offset + len(matrix)] += matrix @ x[row].astype(np.float64)
    return y
