"""MlaPreprocess in float64, rounding only where the device stores a narrower type.

Those rounding points are inferred from reading the library, not observed on an NPU.
"""

from collections.abc import Mapping

import numpy as np

from ._layout import from_nz, lanes
from ._numbers import Floats, rounded, wide
from .cache import write_rows
from .norm import rms_norm

Inputs = Mapping[str, np.ndarray]

_LATENT, _ROPE, _NOPE, _QUERY_RANK = 512, 64, 128, 1536
_FIXED_HIDDEN, _FIXED_EPSILON = 7168, 1e-6
_NZ_BLOCK = 128
_FUSED, _INT8_NZ, _NZ = 0, 2, 3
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
    half, hidden, wuk = inputs["input"].dtype, wide(inputs["input"]), inputs["wuk"]
    wuk = from_nz(wuk) if wuk.ndim == 4 else wuk.reshape(len(wuk), _NOPE, _LATENT)
    if inputs["wdqkv"].dtype == np.int8:
        epsilon = _FIXED_EPSILON if hidden.shape[1] == _FIXED_HIDDEN else epsilon
        hidden = rms_norm(hidden, inputs["gamma0"], epsilon)[0] + wide(inputs["beta0"])
    results = _layer(inputs, hidden, wuk, (_QUERY_RANK, _ROPE), epsilon, quant_mode == _PER_TOKEN)
    query, latent, query_rope, key_rope = (rounded(x, half).astype(half) for x in results[:4])
    if cache_mode == _INT8_NZ:
        # The device reads both scales as the input's type, whatever type they declare.
        gains = wide(inputs["qNopeScale"].view(half)).reshape(-1)[: len(wuk)]
        query = _int8(wide(query) * gains[:, None])
        latent = _int8(results[1] / wide(inputs["ctkvScale"].view(half)).flat[0])

    slots, nz = inputs["slotmapping"], _NZ_BLOCK * (cache_mode in (_INT8_NZ, _NZ))
    if cache_mode == _FUSED:
        cache = write_rows(inputs["kvCache"], slots, np.hstack([latent, key_rope]), nz)
        return [np.concatenate([query, query_rope], axis=-1), cache]
    cache = write_rows(inputs["kvCache"], slots, latent, nz)
    return [query, cache, query_rope, write_rows(inputs["kvCacheRope"], slots, key_rope, nz)]


def preprocess_fork(inputs: Inputs, *, nz: bool) -> list[np.ndarray]:
    """vLLM-Ascend's version. The last result is the normalised, compressed query."""
    widths = len(inputs["gamma1"]), inputs["kvCacheRope"].shape[-1]
    results = _layer(inputs, wide(inputs["input"]), inputs["wuk"], widths, _FIXED_EPSILON, False)
    for at, cache in ((1, "kvCache"), (3, "kvCacheRope")):
        results[at] = write_rows(inputs[cache], inputs["slotmapping"], results[at], _NZ_BLOCK * nz)
    return results


def _layer(
    inputs: Inputs, x: Floats, wuk: np.ndarray, widths: tuple, epsilon: float, per_token: bool
) -> list[np.ndarray]:
    """The query, the latent, their rotary parts and the compressed query, after any first norm."""
    half, (heads, plain, width), (rank, rotary) = inputs["input"].dtype, wuk.shape, widths
    down = _matrix(inputs["wdqkv"], width + rotary + rank, x.shape[1])
    up = _matrix(inputs["wuq"], heads * (plain + rotary), rank)
    first = rounded(_project(inputs, 0, x, down, per_token), half)
    inner = rms_norm(first[:, -rank:], inputs["gamma1"], epsilon)[0]
    inner += wide(inputs["beta1"]) if up.dtype == np.int8 else 0
    second = rounded(_project(inputs, 1, inner, up, per_token), half).reshape(len(x), heads, -1)
    cos, sin = (wide(inputs.get(name, np.full((1, 1), name == "cos"))) for name in ("cos", "sin"))
    return [
        np.stack([second[:, h, :plain] @ wide(wuk[h]) for h in range(heads)], axis=1),
        rms_norm(first[:, :width], inputs["gamma2"], epsilon)[0],
        _rotate(second[..., plain:], cos[:, None], sin[:, None]),
        _rotate(first[:, width:-rank], cos, sin),
        inner,
    ]


def _project(inputs: Inputs, k: int, y: Floats, weight: np.ndarray, per_token: bool) -> Floats:
    """Projection number k. With int8, its sums are integers that float64 holds exactly."""
    if weight.dtype != np.int8:
        return _times(rounded(y, inputs["input"].dtype), weight)
    descale = inputs[f"deScale{k}"]
    if descale.dtype == np.int64:
        descale = (descale & 0xFFFFFFFF).astype(np.uint32).view(np.float32)
    if per_token:
        step = np.abs(y).max(axis=-1, keepdims=True) / 127
        return _times(wide(_int8(y / step)), weight) * wide(descale) * step
    levels = _int8(y / wide(inputs[f"quantScale{k}"]) + wide(inputs[f"quantOffset{k}"]))
    bias = wide(inputs[f"bias{k}"]).reshape(-1)[: len(weight)]
    return (_times(wide(levels), weight) + bias) * wide(descale)


def _times(x: Floats, weight: np.ndarray) -> Floats:
    """x @ weight.T, widening a few rows of the weight at a time to spare memory."""
    return np.hstack([x @ wide(weight[i : i + 512]).T for i in range(0, len(weight), 512)])


def _matrix(weight: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """The [rows, columns] matrix at the start of an NZ buffer."""
    strips = -(-columns // lanes(weight))
    size = strips * rows * lanes(weight)
    if weight.size < size:
        raise ValueError(f"a [{rows}, {columns}] weight needs {size} values, got {weight.size}")
    return from_nz(weight.reshape(-1)[:size].reshape(strips, rows, -1))[:, :columns]


def _rotate(x: Floats, cos: Floats, sin: Floats) -> Floats:
    low, high = np.split(x, 2, axis=-1)
    return x * cos + np.concatenate([-high, low], axis=-1) * sin


def _int8(x: Floats) -> np.ndarray:
    """The device converts to int8 by way of float16, so it rounds twice."""
    return np.rint(np.clip(rounded(x, np.float16), -128, 127)).astype(np.int8)
