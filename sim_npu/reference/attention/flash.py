"""The attention of training, one query at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_LOWEST = float(np.finfo(np.float32).min)


def _requests(x: np.ndarray, layout: str, width: int, ends: list[int]) -> list[np.ndarray]:
    """Views `[rows, heads, width]`."""
    if layout == "TND":
        return [x[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    parts = [x[:, b] for b in range(x.shape[1])] if layout == "SBH" else list(x)
    return [p.swapaxes(0, 1) if layout == "BNSD" else p.reshape(len(p), -1, width) for p in parts]


def in_sight(mode: int, back: int, ahead: int, queries: int, keys: int) -> np.ndarray:
    """`[queries, keys]`: what a sparse mode leaves visible, before any mask of the caller's."""
    distance = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries) * (mode > 2)
    if mode in (2, 3):
        return distance <= 0
    return (mode == 1) | ((distance >= -back) & (distance <= ahead))


def flash_attention(p: Any, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """The output, and each row's largest score and sum of weights, eight times over.

    `p` has the operator's parameters.
    """
    heads, layout, mode = p.head_num, p.input_layout, p.sparse_mode
    query, key, value = (inputs[name].astype(float) for name in ("query", "key", "value"))
    merged, mask, sinks = layout[-1] == "H", inputs.get("attenMask"), inputs.get("sink")
    width = query.shape[-1] // (heads if merged else 1)
    value_width = value.shape[-1] * width // key.shape[-1]
    out = np.zeros((*query.shape[:-1], value_width * (heads if merged else 1)))
    q_ends, k_ends = (inputs.get(f"actualSeq{x}len", np.zeros(0)).tolist() for x in ("Q", "Kv"))
    views = (query, width, q_ends), (key, width, k_ends), (value, value_width, k_ends)
    requests = [
        _requests(x, layout, n, ends) for x, n, ends in (*views, (out, value_width, q_ends))
    ]
    single = max(map(len, requests[0])) == 1
    mode = 1 if mask is None or (single and not mode) else mode
    statistics = []
    for b, (q, k, v, result) in enumerate(zip(*requests, strict=True)):
        found = np.zeros((2, heads, len(q), 8))
        for i, allowed in enumerate(in_sight(mode, p.pre_tockens, p.next_tockens, len(q), len(k))):
            for h in range(heads):
                seen, g = allowed.copy(), h * k.shape[1] // heads
                if mask is not None and mode < 2:
                    own = mask if mask.ndim == 2 else mask[b % len(mask), h % mask.shape[1]]
                    seen &= own[i, : len(k)] == 0
                logits = np.r_[p.scale * k[seen, g] @ q[i, h], [] if sinks is None else sinks[h]]
                weights = np.exp(logits - (peak := logits.max(initial=_LOWEST)))
                result[i, h] = weights[: seen.sum()] @ v[seen, g] / (weights.sum() or 1)
                found[:, h, i] = [[peak], [weights.sum()]]
                if mask is not None and mode < 2 and not logits.size:  # Undefined on the device.
                    result[i, h] = found[:, h, i] = np.nan
        statistics.append(found.swapaxes(1, 2) if p.softmax_layout else found)
    if layout != "TND":
        return [out, *np.stack(statistics, axis=1)]
    flat = np.zeros((2, len(query) * heads * 8))
    joined = np.hstack([each.reshape(2, -1) for each in statistics])
    flat[:, : joined.shape[1]] = joined
    return [out, *flat.reshape(2, len(query), heads, 8)]
