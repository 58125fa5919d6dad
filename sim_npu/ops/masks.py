"""The device's standard masks, as NumPy arrays. `dtype` is float16 or bfloat16."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sim_npu.tensor import DType

_HIDE = -10000.0


def _half(dtype: Any) -> DType:
    half = DType.of(dtype)
    if half not in (DType.FLOAT16, DType.BF16):
        raise ValueError(f"A mask is float16 or bfloat16, got {half}.")
    return half


def _added(hidden: np.ndarray, dtype: Any, value: float = _HIDE) -> np.ndarray:
    numpy = _half(dtype).numpy
    return np.where(hidden, numpy.type(value), numpy.type(0))


def _dense(hidden: np.ndarray, dtype: Any) -> np.ndarray:
    """Prefill adds a float16 mask, but multiplies a bfloat16 one by -3e38."""
    return _added(hidden, dtype, 1.0 if _half(dtype) is DType.BF16 else _HIDE)


def spec_mask(
    lengths: Sequence[int] | np.ndarray, q_lengths: int | Sequence[int] | np.ndarray, dtype: Any
) -> np.ndarray:
    """The causal `[tokens, max length]` mask of `mask_type="spec"`."""
    keys, queries = np.broadcast_arrays(lengths, q_lengths)
    last = np.concatenate([np.arange(n - q, n) for n, q in zip(keys, queries, strict=True)])
    return _added(np.arange(max(keys.max(), 1)) > last[:, None], dtype)


def mask_free_mask(q_lengths: int | Sequence[int] | np.ndarray, dtype: Any) -> np.ndarray:
    """The causal mask of paged `mask_type="mask_free"`: one slab a sequence if counts differ."""
    queries = np.atleast_1d(q_lengths)
    rows = np.arange(max(128, 125 + 2 * queries.max()))[:, None]
    slabs = _added(np.arange(128) > rows + 1 - queries[:, None, None], dtype)
    return slabs[0] if (queries == queries[0]).all() else slabs


def prefill_mask(dtype: Any) -> np.ndarray:
    """The `[512, 512]` triangle that makes mask-free prefill and RingMLA causal at any length."""
    return _dense(~np.tri(512, dtype=bool), dtype)


def window_mask(length: int, window: int, dtype: Any) -> np.ndarray:
    """The `[length, length]` mask with which a query sees itself and `window - 1` earlier keys."""
    seen = np.tri(length, dtype=bool) & ~np.tri(length, k=-min(window, length), dtype=bool)
    return _dense(~seen, dtype)
