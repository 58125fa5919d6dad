"""The operators that take lists of tensors."""

from collections.abc import Sequence

import numpy as np


def attention_update(
    lses: Sequence[np.ndarray], outs: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Merges parts `[rows]` and `[rows, width]`. A part with an infinite lse saw no key."""
    logs = np.array([np.where(np.isinf(lse), -np.inf, lse) for lse in lses], np.float64)
    with np.errstate(invalid="ignore"):
        total = np.logaddexp.reduce(logs, axis=0)
        merged = np.zeros(outs[0].shape)
        for log, out in zip(logs, outs, strict=True):
            values = np.where(np.isinf(log)[:, None], 0, out.astype(np.float64))
            merged += values * np.exp(log - total)[:, None]
    return merged, total


def concat(parts: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """Lays the parts' slices along `axis` end to end. Parts without elements add nothing."""
    slices = [each for part in parts if part.size for each in np.moveaxis(part, axis, 0)]
    return np.moveaxis(np.array(slices, np.float64), 0, axis)
