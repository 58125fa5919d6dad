"""Norms."""

from collections.abc import Sequence

import numpy as np

from sim_npu.reference.quant import quantize, smoothed_quant


def rms_norm(x: np.ndarray, gamma: np.ndarray, epsilon: float) -> tuple[np.ndarray, np.ndarray]:
    """The result and the reciprocal root mean square, over the trailing axes that `gamma` has."""
    x = x.astype(float)
    energy = np.square(x).sum(tuple(range(-gamma.ndim, 0)), keepdims=True)
    rstd = (energy / gamma.size + epsilon) ** -0.5
    return x * rstd * gamma.astype(float), rstd


def atb_rms_norm(x: np.ndarray, gamma: np.ndarray, epsilon: float, model_type: int) -> np.ndarray:
    """Gemma, which is model type 1, stores its gains less one."""
    return rms_norm(x, gamma.ravel() + (model_type == 1), epsilon)[0]


def add_rms_norm(
    x1: np.ndarray, x2: np.ndarray, gamma: np.ndarray, epsilon: float
) -> tuple[np.ndarray, ...]:
    return *rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def gemma_rms_norm(x: np.ndarray, gamma: np.ndarray, epsilon: float) -> tuple[np.ndarray, ...]:
    return rms_norm(x, gamma + 1, epsilon)


def add_rms_norm_bias(
    x1: np.ndarray, x2: np.ndarray, gamma: np.ndarray, beta: np.ndarray | None, epsilon: float
) -> tuple[np.ndarray, ...]:
    y, *rest = add_rms_norm(x1, x2, gamma, epsilon)
    return y if beta is None else y + beta, *rest


def add_rms_norm_quant(
    x1: np.ndarray,
    x2: np.ndarray,
    gamma: np.ndarray,
    scales1: np.ndarray,
    zero_points1: np.ndarray | None,
    beta: np.ndarray | None,
    scales2: np.ndarray | None,
    zero_points2: np.ndarray | None,
    epsilon: float,
    div_mode: bool,
) -> list[np.ndarray]:
    y, _, x = add_rms_norm_bias(x1, x2, gamma, beta, epsilon)
    pairs = (scales1, zero_points1), (scales2, zero_points2)
    return [0 * y if s is None else quantize(y, s, z, div_mode) for s, z in pairs] + [x]


def rms_norm_cast(x: np.ndarray, gamma: np.ndarray, epsilon: float) -> list[np.ndarray]:
    return [rms_norm(x, gamma, epsilon)[0]] * 2


def rms_norm_dynamic_quant(
    x: np.ndarray,
    gamma: np.ndarray,
    smooth: np.ndarray | None,
    beta: np.ndarray | None,
    epsilon: float,
) -> tuple[np.ndarray, np.ndarray]:
    y = rms_norm(x, gamma, epsilon)[0]
    return smoothed_quant(y if beta is None else y + beta, smooth)


def add_rms_norm_dynamic_quant(
    x1: np.ndarray,
    x2: np.ndarray,
    gamma: np.ndarray,
    smooth1: np.ndarray | None,
    smooth2: np.ndarray | None,
    beta: np.ndarray | None,
    epsilon: float,
    output_mask: Sequence[int],
) -> list[np.ndarray]:
    """The int8 results that the mask picks, the sum, and then their scales."""
    pairs = [
        rms_norm_dynamic_quant(x1 + x2, gamma, smooth, beta, epsilon)
        for smooth, picked in zip((smooth1, smooth2), output_mask, strict=True)
        if picked
    ]
    return [*(y for y, _ in pairs), x1 + x2, *(scale for _, scale in pairs)]


def layer_norm(x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, epsilon: float) -> np.ndarray:
    mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
    return gamma * (x - mean) / np.sqrt(variance + epsilon) + beta
