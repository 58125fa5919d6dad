"""Float64 references for the building blocks of a layer: norm, rotation and the copies."""

import math
from collections.abc import Sequence

import numpy as np

__all__ = ["rms_norm", "rope", "split", "transpose"]


def rms_norm(x: np.ndarray, gamma: np.ndarray, epsilon: float, *, gemma: bool) -> np.ndarray:
    """Scales each row by way of its Euclidean length. Gemma stores its gains less one."""
    x, gains = x.astype(float), gamma.astype(float).ravel() + gemma
    length = np.linalg.norm(x, axis=-1, keepdims=True)
    return x * gains * (length**2 / gains.size + epsilon) ** -0.5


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


def split(x: np.ndarray, axis: int, parts: int, sizes: Sequence[int]) -> list[np.ndarray]:
    """Deals the slices along `axis` out in order; in equal shares if `sizes` is empty."""
    owner = np.repeat(np.arange(parts), sizes or x.shape[axis] // parts)
    return [x.astype(float).compress(owner == part, axis) for part in range(parts)]


def transpose(x: np.ndarray, perm: Sequence[int]) -> np.ndarray:
    """Gathers every element by its offset in `x`."""
    grid = np.indices([x.shape[axis] for axis in perm], sparse=True)
    offsets = np.ravel_multi_index([grid[perm.index(axis)] for axis in range(x.ndim)], x.shape)
    return x.astype(float).ravel()[offsets]
