"""ACL's fused steps before attention: norm, rotation and the write to the cache."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ._numbers import rounded
from .cache import write_rows
from .matmul import transpose_batch_matmul
from .norm import rms_norm
from .quant import dynamic_quant
from .rope import interleave_rope


def kv_rms_norm_rope(
    inputs: Mapping[str, np.ndarray], epsilon: float
) -> tuple[np.ndarray, np.ndarray]:
    """The rows meant for the RoPE cache and for the latent cache, not yet quantised."""
    kv, gamma, cos, sin = (inputs[name] for name in ("kv", "gamma", "cos", "sin"))
    normed, _ = rms_norm(kv[..., : gamma.size], gamma, epsilon)
    if "v" not in inputs:
        return interleave_rope(kv[..., gamma.size :], cos, sin), normed
    normed[..., :64] = interleave_rope(normed[..., :64], cos, sin)
    return normed, inputs["v"].astype(float)


def store(
    cache: np.ndarray, rows: np.ndarray, index: np.ndarray, mode: str, scale: np.ndarray | None
) -> np.ndarray:
    """`cache` after `rows [b, 1, s, D]` are written, in a mode such as `PA_BLK_NZ`."""
    if scale is not None:
        rows = np.rint(rows * scale.astype(float)).clip(-128, 127)
    size, token = cache.shape[1], np.arange(rows.shape[2])
    slots = entries = index.reshape(len(rows), -1)[:, token // size if "BLK" in mode else token]
    if "BLK" in mode:
        slots = entries // size * size + token % size
    elif mode == "NORM":
        slots = entries + cache.shape[2] * np.arange(len(rows))[:, None]
    return write_rows(cache, np.where(entries == -1, -1, slots), rows, size * ("NZ" in mode), float)


def _row_slots(inputs: Mapping[str, np.ndarray], mode: str, tokens: int) -> list[int]:
    index, size = inputs.get("cacheIndex"), inputs["kvCache"].shape[1]
    if index is None:
        return list(range(tokens))
    if "BLK" not in mode:
        return index.ravel().tolist()
    packed, pages, slots = inputs["tokenX"].ndim == 2, iter(index.flat), list[int]()
    lengths = (
        np.diff([0, *inputs["actualSeqLen"]]) if packed else [tokens // len(index)] * len(index)
    )
    for length in lengths:
        for position in range(length):
            page = next(pages) if position % size == 0 else slots[-1] // size
            slots.append(page * size + position % size)
    return slots


def mla_prolog(inputs: Mapping[str, np.ndarray], p: Any) -> dict[str, np.ndarray]:
    """The outputs by slot name. `p` has the parameters."""
    *lead, hidden = inputs["tokenX"].shape
    x = inputs["tokenX"].reshape(-1, hidden).astype(float) * inputs.get("dequantScaleX", 1.0)
    dtype, nope = inputs["weightUk"].dtype, inputs["weightUk"].shape[1]
    half = partial(rounded, dtype=dtype)

    def rotated(values: np.ndarray) -> np.ndarray:
        if "ropeCos" not in inputs:
            return values
        cos, sin = (inputs[name].reshape(len(x), 1, -1) for name in ("ropeCos", "ropeSin"))
        return interleave_rope(values, cos, sin)

    def weight(name: str) -> np.ndarray:
        return inputs[f"weight{name}"].astype(float) * inputs.get(f"dequantScaleW{name}", 1.0)

    def steps(values: np.ndarray) -> np.ndarray:
        return np.rint(values).clip(-128, 127)

    norm = rms_norm(x @ weight("Dq"), inputs["rmsnormGammaCq"], p.rmsnorm_epsilon_cq)[0]
    norm = norm * p.qc_qr_scale * inputs.get("smoothScalesCq", 1)
    norm, step = dynamic_quant(norm) if p.weight_quant_mode else (half(norm), np.ones(len(x)))
    heads = (norm * step[:, None] @ weight("UqQr")).reshape(len(x), len(inputs["weightUk"]), -1)
    query = transpose_batch_matmul(half(heads[..., :nope]), inputs["weightUk"], (1, 0, 2), 1)
    query_rope, scale = rotated(heads[..., nope:]), np.zeros(1)
    latent, key = np.split((x @ weight("DkvKr"))[:, None], [512], axis=-1)
    latent = rms_norm(latent, inputs["rmsnormGammaCkv"], p.rmsnorm_epsilon_ckv)[0] * p.kc_scale
    key = rotated(key)
    if p.kv_cache_quant_mode == 1:
        factor = float(inputs["quantScaleCkv"].flat[0])
        latent, (query, scale) = steps(latent * factor), dynamic_quant(half(query))
        query_rope = half(query_rope) * factor / np.where(scale == 0, 1, scale)[..., None]
    elif p.kv_cache_quant_mode == 2:
        latent, key = steps(latent * inputs["quantScaleCkv"]), steps(key * inputs["quantScaleCkr"])
    elif p.kv_cache_quant_mode == 3:
        edges = np.abs(latent).reshape(len(x), 1, 4, -1).max(-1) * inputs.get("kNopeClipAlpha", 1)
        codes = np.rint(127 * latent / edges.repeat(128, -1)).clip(-127, 127).astype(np.int8)
        parts = codes, key.astype(dtype), (edges / 127).astype(np.float32)
        latent = np.concatenate([part.view(np.int8) for part in parts], axis=-1)

    def stored(name: str, rows: np.ndarray) -> np.ndarray:
        slots = np.maximum(_row_slots(inputs, p.cache_mode, len(x)), -1)
        nz_block = inputs[name].shape[1] * p.cache_mode.endswith("NZ")
        return write_rows(inputs[name], slots, rows, nz_block, float)

    return {
        "query": query.reshape(*lead, *query.shape[1:]),
        "queryRope": query_rope.reshape(*lead, *query_rope.shape[1:]),
        "kvCacheOut": stored("kvCache", latent),
        **({} if p.kv_cache_quant_mode == 3 else {"krCacheOut": stored("krCache", key)}),
        "dequantScaleQNope": scale[..., None],
        "queryNorm": norm.reshape(*lead, -1),
        "dequantScaleQNorm": step[:, None],
    }
