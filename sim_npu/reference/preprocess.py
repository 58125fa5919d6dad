"""MlaPreprocess in float64, rounding only where the device stores a narrower type.

Those rounding points are inferred from reading the library, not observed on an NPU.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ._layout import from_nz, lanes

Floats = NDArray[np.float64]
Inputs = Mapping[str, np.ndarray]

_LATENT, _ROPE, _NOPE, _QUERY_RANK = 512, 64, 128, 1536
_FIXED_HIDDEN, _FIXED_EPSILON = 7168, 1e-6
_NZ_BLOCK = 128
_FUSED, _SPLIT, _INT8_NZ, _NZ = range(4)
_PER_TOKEN = 1


def preprocess(
    inputs: Inputs, *, cache_mode: int, quant_mode: int, epsilon: float
) -> list[np.ndarray]:
    """Turns hidden states into absorbed queries, and caches each token's latent and rotary key.

    Args:
        inputs: arrays by ATB's slot names ("input", "gamma0", ..., "qNopeScale"), absent ones left
            out. Weights and caches are read as flat memory; wuk is NZ if it has four axes.
        cache_mode: 0 one fused cache, 1 two caches, 2 INT8 and NZ, 3 NZ.
        quant_mode: 0 per tensor, 1 per token.
        epsilon: of the norms. The fixed route (hidden size 7168, int8 weights) uses 1e-6 instead.

    Returns:
        [query, cache] for cache mode 0, else [query, cache, rotary query, rotary cache], each in
        the device's dtype. The caches are updated copies of the inputs.
    """
    if cache_mode not in range(4) or quant_mode not in range(2):
        raise ValueError(
            f"cache_mode must be 0 to 3 and quant_mode 0 or 1, got {cache_mode} and {quant_mode}"
        )
    half = inputs["input"].dtype
    hidden = _wide(inputs["input"])
    tokens, heads = len(hidden), len(inputs["wuk"])
    down = _matrix(inputs["wdqkv"], _LATENT + _ROPE + _QUERY_RANK, hidden.shape[1])
    up = _matrix(inputs["wuq"], heads * (_NOPE + _ROPE), _QUERY_RANK)

    if down.dtype == np.int8:
        epsilon = _FIXED_EPSILON if hidden.shape[1] == _FIXED_HIDDEN else epsilon
        per_token = quant_mode == _PER_TOKEN
        first = _round(_project(inputs, 0, _norm(hidden, epsilon), down, per_token), half)
        second = _project(inputs, 1, _norm(first[:, -_QUERY_RANK:], epsilon), up, per_token)
    else:
        first = _round(_times(hidden, down), half)
        normed = _norm(first[:, -_QUERY_RANK:], epsilon) * _wide(inputs["gamma1"])
        second = _times(_round(normed, half), up)
    second = _round(second, half).reshape(tokens, heads, _NOPE + _ROPE)

    wuk = inputs["wuk"]
    wuk = from_nz(wuk) if wuk.ndim == 4 else wuk.reshape(heads, _NOPE, _LATENT)
    query = np.stack([second[:, h, :_NOPE] @ _wide(wuk[h]) for h in range(heads)], axis=1)
    query = _cast(query, half)
    latent = _norm(first[:, :_LATENT], epsilon) * _wide(inputs["gamma2"])
    cos, sin = _wide(inputs["cos"]), _wide(inputs["sin"])
    query_rope = _cast(_rotate(second[..., _NOPE:], cos[:, None], sin[:, None]), half)
    key_rope = _cast(_rotate(first[:, _LATENT : _LATENT + _ROPE], cos, sin), half)

    if cache_mode == _INT8_NZ:
        # The device reads both scales as the input's type, whatever type they declare.
        gains = _wide(inputs["qNopeScale"].view(half)).reshape(-1)[:heads]
        query = _int8(_wide(query) * gains[:, None])
        rows = _int8(latent / _wide(inputs["ctkvScale"].view(half)).flat[0])
    else:
        rows = _cast(latent, half)

    slots, nz = inputs["slotmapping"], cache_mode in (_INT8_NZ, _NZ)
    if cache_mode == _FUSED:
        cache = _store(inputs["kvCache"], slots, np.hstack([rows, key_rope]), nz)
        return [np.concatenate([query, query_rope], axis=-1), cache]
    cache = _store(inputs["kvCache"], slots, rows, nz)
    return [query, cache, query_rope, _store(inputs["kvCacheRope"], slots, key_rope, nz)]


def preprocess_fork(inputs: Inputs, *, nz: bool) -> list[np.ndarray]:
    """vLLM-Ascend's version. The last result is the normalised, compressed query."""
    half, hidden, wuk = inputs["input"].dtype, _wide(inputs["input"]), _wide(inputs["wuk"])
    heads, plain, width = wuk.shape
    rank, rotary = len(inputs["gamma1"]), inputs["kvCacheRope"].shape[-1]
    down = _matrix(inputs["wdqkv"], width + rotary + rank, hidden.shape[1])
    unscaled = {**inputs, "gamma0": np.ones(1), "beta0": np.zeros(1)}
    first = _round(_project(unscaled, 0, hidden, down, False), half)
    normed = _norm(first[:, -rank:], _FIXED_EPSILON)
    up = _matrix(inputs["wuq"], heads * (plain + rotary), rank)
    second = _round(_project(inputs, 1, normed, up, False), half).reshape(len(hidden), heads, -1)
    cos, sin = (_wide(inputs.get(name, np.full((1, 1), name == "cos"))) for name in ("cos", "sin"))
    latent = _norm(first[:, :width], _FIXED_EPSILON) * _wide(inputs["gamma2"])
    key = _rotate(first[:, width:-rank], cos, sin)
    return [
        np.einsum("thp,hpc->thc", second[..., :plain], wuk),
        _store(inputs["kvCache"], inputs["slotmapping"], _cast(latent, half), nz),
        _rotate(second[..., plain:], cos[:, None], sin[:, None]),
        _store(inputs["kvCacheRope"], inputs["slotmapping"], _cast(key, half), nz),
        normed * _wide(inputs["gamma1"]) + _wide(inputs["beta1"]),
    ]


def _project(inputs: Inputs, k: int, normed: Floats, weight: np.ndarray, per_token: bool) -> Floats:
    """Quantised projection number k. Its sums are integers that float64 holds exactly."""
    y = normed * _wide(inputs[f"gamma{k}"]) + _wide(inputs[f"beta{k}"])
    descale = inputs[f"deScale{k}"]
    if descale.dtype == np.int64:
        descale = (descale & 0xFFFFFFFF).astype(np.uint32).view(np.float32)
    if per_token:
        step = np.abs(y).max(axis=-1, keepdims=True) / 127
        return _times(_wide(_int8(y / step)), weight) * _wide(descale) * step
    levels = _int8(y / _wide(inputs[f"quantScale{k}"]) + _wide(inputs[f"quantOffset{k}"]))
    bias = _wide(inputs[f"bias{k}"]).reshape(-1)[: len(weight)]
    return (_times(_wide(levels), weight) + bias) * _wide(descale)


def _times(x: Floats, weight: np.ndarray) -> Floats:
    """x @ weight.T, widening a few rows of the weight at a time to spare memory."""
    return np.hstack([x @ _wide(weight[i : i + 512]).T for i in range(0, len(weight), 512)])


def _matrix(weight: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The [rows, columns] matrix at the start of an NZ buffer."""
    strips = -(-columns // lanes(weight))
    size = strips * rows * lanes(weight)
    if weight.size < size:
        raise ValueError(f"a [{rows}, {columns}] weight needs {size} values, got {weight.size}")
    return from_nz(weight.reshape(-1)[:size].reshape(strips, rows, -1))[:, :columns]


def _store(cache: np.ndarray, slots: np.ndarray, rows: np.ndarray, nz: bool) -> np.ndarray:
    updated, width = cache.copy(), rows.shape[1]
    block, strip = (_NZ_BLOCK, lanes(cache)) if nz else (1, width)
    pages = updated.reshape(-1, width // strip, block, strip)
    for slot, row in zip(slots.tolist(), rows, strict=True):
        if not -1 <= slot < len(pages) * block:
            raise ValueError(f"slots must be -1 to {len(pages) * block - 1}, got {slot}")
        if slot != -1:
            pages[slot // block, :, slot % block] = row.reshape(-1, strip)
    return updated


def _norm(x: Floats, epsilon: float) -> Floats:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)


def _rotate(x: Floats, cos: Floats, sin: Floats) -> Floats:
    low, high = np.split(x, 2, axis=-1)
    return x * cos + np.concatenate([-high, low], axis=-1) * sin


def _int8(x: Floats) -> np.ndarray:
    """The device converts to int8 by way of float16, so it rounds twice."""
    return np.rint(np.clip(_round(x, np.dtype(np.float16)), -128, 127)).astype(np.int8)


def _cast(x: Floats, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        return x.astype(dtype)


def _round(x: Floats, dtype: np.dtype) -> Floats:
    return _wide(_cast(x, dtype))


def _wide(array: np.ndarray) -> Floats:
    return np.asarray(array).astype(np.float64)
