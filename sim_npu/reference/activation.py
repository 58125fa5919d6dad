"""Activations."""

import numpy as np


def swiglu(x: np.ndarray, dim: int) -> np.ndarray:
    gate, value = np.split(x.astype(float), 2, dim)
    return gate * value * (1 + np.tanh(gate / 2)) / 2


def fast_gelu(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.tanh(0.851 * x)) / 2


def clamped_glu(
    a: np.ndarray, b: np.ndarray, limit: float, alpha: float = 1, bias: float = 0
) -> np.ndarray:
    if limit:
        a, b = a.clip(None, limit), b.clip(-limit, limit)
    return a * (1 + np.tanh(alpha * a / 2)) / 2 * (b + bias)
