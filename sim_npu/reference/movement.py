"""Joining, splitting and reordering tensors."""

from collections.abc import Sequence

import numpy as np

from ._layout import from_nz, lanes, to_nz


def concat(parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """Lays the parts' slices along `axis` end to end. Parts without elements add nothing."""
    slices = [each for part in parts if part.size for each in np.moveaxis(part, axis, 0)]
    return np.moveaxis(np.array(slices, np.float64), 0, axis)


def split(x: np.ndarray, split_dim: int, split_num: int, split_sizes: Sequence[int]) -> list:
    """Deals the slices along the axis out in order; in equal shares if there are no sizes."""
    owner = np.repeat(np.arange(split_num), split_sizes or x.shape[split_dim] // split_num)
    return [x.astype(float).compress(owner == part, split_dim) for part in range(split_num)]


def transpose(x: np.ndarray, perm: Sequence[int]) -> np.ndarray:
    """Gathers every element by its offset in `x`."""
    grid = np.indices([x.shape[axis] for axis in perm], sparse=True)
    offsets = np.ravel_multi_index([grid[perm.index(axis)] for axis in range(x.ndim)], x.shape)
    return x.astype(float).ravel()[offsets]


def transdata(x: np.ndarray, *, out_crops: Sequence[int] | None = None) -> np.ndarray:
    """Pads ND [b, m, n] or [m, n] with zeros into NZ; with `out_crops`, the reverse.

    Returns [b, ceil(n / c), m rounded up to 16, c], or [b, *out_crops].
    """
    if out_crops is not None:
        rows, columns = out_crops
        return from_nz(x)[:, :rows, :columns]
    rows, columns = x.shape[-2:]
    matrices = x.reshape(-1, rows, columns)
    padded = np.zeros((len(matrices), rows + -rows % 16, columns + -columns % lanes(x)), x.dtype)
    padded[:, :rows, :columns] = matrices
    return to_nz(padded)
