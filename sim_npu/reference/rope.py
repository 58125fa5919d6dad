"""Rotary embeddings."""

import math
from collections.abc import Sequence

import numpy as np


def interleave_rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    """Rotates neighbouring channels as complex numbers; real parts first, then imaginary ones."""
    pairs = np.ascontiguousarray(x, float).view(complex)
    first, second = np.split(cos.astype(float) + 1j * sin.astype(float), 2, axis=-1)
    return np.concatenate([(pairs * first).real, (pairs * second).imag], axis=-1)


def rope(
    x: np.ndarray, cos: np.ndarray, sin: np.ndarray, blocks: int, lengths: Sequence[int] | None
) -> np.ndarray:
    """Rotates the heads of `x`, `[tokens, width]` or `[a, b, c, d]`, each cut into `blocks`.

    Positions restart with each of `lengths`, if given. With float16 tables the two products are
    rounded to float16, since no tolerance covers that where they cancel.
    """
    tokens, size = math.prod(x.shape[: x.ndim // 2]), cos.shape[1]
    rows = [position for length in lengths or [tokens] for position in range(length)]
    column, step = np.arange(size), size // blocks
    sign = np.where(column // step % 2, 1, -1)
    heads = x.astype(float).reshape(tokens, -1, size)
    terms = [
        heads * cos[rows, None].astype(float),
        heads[..., column - sign * step] * sign * sin[rows, None].astype(float),
    ]
    if cos.dtype == np.float16:
        terms = [term.astype(np.float16).astype(float) for term in terms]
    return (terms[0] + terms[1]).reshape(x.shape)
