"""Quantising to int8."""

import numpy as np


def dynamic_quant(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row in steps of its largest magnitude over 127, and that step."""
    x = x.astype(float)
    peak = np.linalg.norm(x, np.inf, axis=-1)
    return np.rint(127 * x / np.where(peak == 0, 1, peak)[..., None]), peak / 127
