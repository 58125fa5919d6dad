"""Norms."""

import numpy as np


def rms_norm(x: np.ndarray, gamma: np.ndarray, epsilon: float) -> tuple[np.ndarray, np.ndarray]:
    """The result and the reciprocal root mean square, over the trailing axes that `gamma` has."""
    x = x.astype(float)
    energy = np.square(x).sum(tuple(range(-gamma.ndim, 0)), keepdims=True)
    rstd = (energy / gamma.size + epsilon) ** -0.5
    return x * rstd * gamma.astype(float), rstd


def atb_rms_norm(x: np.ndarray, gamma: np.ndarray, epsilon: float, *, gemma: bool) -> np.ndarray:
    """Scales each row by way of its Euclidean length. Gemma stores its gains less one."""
    x, gains = x.astype(float), gamma.astype(float).ravel() + gemma
    length = np.linalg.norm(x, axis=-1, keepdims=True)
    return x * gains * (length**2 / gains.size + epsilon) ** -0.5


def add_rms_norm(
    x1: np.ndarray, x2: np.ndarray, gamma: np.ndarray, epsilon: float
) -> tuple[np.ndarray, ...]:
    return *rms_norm(x1 + x2, gamma, epsilon), x1 + x2
