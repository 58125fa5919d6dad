"""The fractal NZ layout, written out again so that the references depend on nothing they check."""

import numpy as np


def lanes(array: np.ndarray) -> int:
    """How many columns one NZ strip holds."""
    return 32 if array.dtype == np.int8 else 16


def to_nz(matrices: np.ndarray) -> np.ndarray:
    """[..., m, n] as [..., n / c, m, c]."""
    return np.stack(np.split(matrices, matrices.shape[-1] // lanes(matrices), axis=-1), axis=-3)


def from_nz(strips: np.ndarray) -> np.ndarray:
    """[..., n / c, m, c] as [..., m, n], in new memory."""
    return np.concatenate(list(np.moveaxis(strips, -3, 0)), axis=-1)
