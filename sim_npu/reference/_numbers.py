"""Arithmetic that several references need."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = Sequence[int] | np.ndarray


def wide(array: np.ndarray) -> Floats:
    return np.asarray(array).astype(np.float64)


def rounded(values: np.ndarray, dtype: np.dtype | type) -> Floats:
    """As `dtype` holds them, which may be as infinities."""
    with np.errstate(over="ignore"):
        return wide(np.asarray(values).astype(dtype))


def sigmoid(x: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -x))


def softmax(scores: Floats) -> tuple[Floats, Floats]:
    """Each row's probabilities and log-sum-exp; NaN if the row's largest score is infinite."""
    peak = scores.max(axis=-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    return weights / total, peak + np.log(total)


def int8_weights(scores: Floats, lse: Floats, tile: int) -> Floats:
    """Probabilities in 127ths of their tile's largest. Those that round to 0 still count in lse."""
    parts = []
    for part in np.split(scores, range(tile, scores.shape[1], tile), axis=1):
        peak = part.max(axis=1, keepdims=True, initial=-1e300)
        levels = np.rint(rounded(127 * np.exp(part - peak), np.float16))
        parts.append(levels * np.exp(peak - lse) / 127)
    return np.hstack(parts)


def mask_bias(mask: np.ndarray, bfloat16: bool) -> Floats:
    """What prefill adds. It scales a bfloat16 mask in float32, so much beyond 1 is infinite."""
    with np.errstate(over="ignore"):
        return wide(mask.astype(np.float32) * np.float32(-3e38) if bfloat16 else mask)
