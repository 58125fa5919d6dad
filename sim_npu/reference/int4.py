"""Words of eight int4 values, and their products with int8 rows, one expert at a time."""

import numpy as np

from sim_npu.reference._numbers import rounded, wide
from sim_npu.reference.activation import clamped_glu
from sim_npu.reference.quant import dynamic_quant, group_rows, unpack_scale


def pack(values: np.ndarray) -> np.ndarray:
    """Value `8j + i` of the last axis becomes digit `i` of word `j`, in base 16."""
    words = sum(values[..., i::8].astype(np.int64) % 16 * 16**i for i in range(8))
    return np.asarray((words + 2**31) % 2**32 - 2**31, np.int32)


def unpack(words: np.ndarray) -> np.ndarray:
    """The values, from -8 to 7, in float64."""
    values = np.empty((*words.shape[:-1], 8 * words.shape[-1]))
    for i in range(8):
        values[..., i::8] = (words.astype(np.int64) // 16**i + 8) % 16 - 8
    return values


def _in_float16(digits: np.ndarray, weight: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """The sum of each run's scaled product, which is float32 before it is rounded."""
    total, runs = np.zeros((len(digits), weight.shape[1])), len(scales)
    for left, right, scale in zip(
        np.hsplit(digits, runs), np.vsplit(weight, runs), scales, strict=True
    ):
        term = rounded(rounded(left @ right * scale, np.float32), np.float16)
        total = rounded(total + term, np.float16)
    return total


def w4a8_grouped(
    x: np.ndarray,
    words: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray,
    token_scale: np.ndarray,
    groups: np.ndarray,
    *,
    totals: bool,
) -> np.ndarray:
    """The product with `x - 8`, which the device makes from the two base-16 digits of x."""
    out = np.zeros((len(x), bias.shape[1]))
    for e, own in enumerate(group_rows(groups, len(x), totals=totals)):
        weight, scales = unpack(words[e]), np.atleast_2d(unpack_scale(scale[e])[0])
        high, low = np.divmod(wide(x[own]), 16)
        sums = 16 * _in_float16(high, weight, scales) + _in_float16(low - 8, weight, scales)
        out[own] = (sums + bias[e]) * token_scale.reshape(-1, 1)[own]
    return out


def swiglu_quant(products: np.ndarray, limit: float) -> tuple[np.ndarray, np.ndarray]:
    left, right = np.hsplit(products, 2)
    return dynamic_quant(clamped_glu(left, right, limit))
