"""Activations."""

import math

import numpy as np


def swiglu(x: np.ndarray, dim: int) -> np.ndarray:
    gate, value = np.split(x.astype(float), 2, dim)
    return gate * value * (1 + np.tanh(gate / 2)) / 2


def fast_gelu(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.tanh(0.851 * x)) / 2


def gelu(x: np.ndarray, approximate: str) -> np.ndarray:
    if approximate == "tanh":
        return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2


def geglu(x: np.ndarray, dim: int, approximate: int, activate_left: bool) -> list[np.ndarray]:
    a, b = np.split(x, 2, dim)
    activated = gelu(a if activate_left else b, "tanh" if approximate else "none")
    return [activated * (b if activate_left else a), activated]


def clamped_glu(
    a: np.ndarray, b: np.ndarray, limit: float, alpha: float = 1, bias: float = 0
) -> np.ndarray:
    if limit:
        a, b = a.clip(None, limit), b.clip(-limit, limit)
    return a * (1 + np.tanh(alpha * a / 2)) / 2 * (b + bias)


def clipped_swiglu(
    x: np.ndarray,
    groups: np.ndarray | None,
    dim: int,
    alpha: float,
    limit: float,
    bias: float,
    interleaved: bool,
) -> np.ndarray:
    """`groups` counts rows, and those beyond its total are zero."""
    places = np.arange(x.shape[dim])
    is_value = places % 2 == 1 if interleaved else places >= len(places) / 2
    a, b = x.compress(~is_value, dim), x.compress(is_value, dim)
    y = clamped_glu(a.clip(None, limit), b.clip(-limit, limit), 0, alpha, bias)
    if groups is not None:
        y[np.arange(y[..., 0].size).reshape(y.shape[:-1]) >= groups.sum()] = 0
    return y


def situ_glu(x: np.ndarray, beta: float, linear_beta: float) -> np.ndarray:
    a, b = np.split(x, 2, axis=-1)
    b = linear_beta * np.tanh(b / linear_beta) if linear_beta else b
    return beta * np.tanh(a / beta) * (1 + np.tanh(a / 2)) / 2 * b
