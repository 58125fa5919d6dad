"""Activations."""

import numpy as np

__all__ = ["swiglu"]


def swiglu(x: np.ndarray, axis: int) -> np.ndarray:
    gate, value = np.split(x.astype(float), 2, axis)
    return gate * value * (1 + np.tanh(gate / 2)) / 2
