"""Activations."""

import numpy as np


def swiglu(x: np.ndarray, dim: int) -> np.ndarray:
    gate, value = np.split(x.astype(float), 2, dim)
    return gate * value * (1 + np.tanh(gate / 2)) / 2
