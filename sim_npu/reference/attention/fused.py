"""Fused infer attention in float64: one request and head at a time, under a boolean mask."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sim_npu.reference._layout import from_nz
from sim_npu.reference._numbers import int8_weights, rounded
from sim_npu.reference.attention.flash import in_sight

_INT8_TILE = 512


def _request(array: np.ndarray, axes: str, heads: int, b: int, rows: slice) -> np.ndarray:
    """A view of one request's rows as [heads, rows, width]."""
    match axes:
        case "TND":
            return array[rows].swapaxes(0, 1)
        case "NTD":
            return array[:, rows]
        case "BNSD":
            return array[b, :, rows]
        case "NBSD":
            return array[:, b, rows]
    return array[b].reshape(array.shape[1], heads, -1)[rows].swapaxes(0, 1)


def _unpage(cache: np.ndarray, heads: int, pages: np.ndarray, length: int) -> np.ndarray:
    """A request's first `length` tokens as [heads, length, width]."""
    size = cache.shape[-2]
    used = cache[pages[: -(-length // size)]]
    if cache.ndim == 3:
        used = np.stack(np.split(used, heads, axis=2), axis=1)
    if cache.ndim == 5:
        used = from_nz(used)
    return np.concatenate(list(used), axis=1)[:, :length]


def _spans(lengths: np.ndarray | None, batch: int, axis: int, cumulative: bool) -> list[slice]:
    if lengths is None:
        return [slice(0, axis)] * batch
    ends = lengths.tolist()
    if cumulative:
        return [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]
    return [slice(0, end) for end in (ends * batch)[:batch]]


def fused_attention(p: Any, inputs: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The output and the lse, for the operator's parameters `p` and inputs by slot name."""
    heads, kv_heads, layout = p.num_heads, p.num_key_value_heads or p.num_heads, p.input_layout.name
    axes, out_axes = layout.split("_")[0], layout.split("_")[-1]
    query, value, table = inputs["query"], inputs["value"], inputs.get("blockTable")
    packed, int8, mask = "T" in axes, query.dtype == np.int8, inputs.get("attenMask")
    q_lengths, kv_lengths = inputs.get("actualSeqLengths"), inputs.get("actualSeqLengthsKv")
    along = axes.index("T" if packed else "S")
    batch, rows = len(inputs["actualSeqLengths"] if packed else query), query.shape[along]
    q_spans = _spans(q_lengths if packed or rows > 1 else None, batch, rows, packed)
    kv_spans = _spans(kv_lengths, batch, value.shape[along], packed and table is None)
    longest = max(span.stop - span.start for span in q_spans) if packed else rows
    mode = p.sparse_mode or (1 if mask is None or longest == 1 else 0)
    if mask is not None and mask.ndim == 2 and mode < 2:
        mask = mask[:, None] if rows == 1 and len(mask) == batch else mask[None]

    width = value.shape[-1] // (kv_heads if table is None and axes == "BSH" else 1)
    if table is not None:
        width = _unpage(value, kv_heads, np.zeros(1, int), 1).shape[-1]
    extent = {"B": batch, "S": rows, "T": rows, "N": heads, "D": width, "H": heads * width}
    lse_axes = "TND" if packed else "BNSD"
    out = np.zeros([extent[axis] for axis in out_axes])
    lse = np.full([extent[axis] for axis in lse_axes[:-1]] + [1], np.inf)

    def queries(name: str, b: int) -> np.ndarray:
        array = inputs[name]
        array = array[..., None] if array.ndim < query.ndim else array
        return _request(array, axes, heads, b, q_spans[b]).astype(np.float64)

    def keys(name: str, b: int) -> np.ndarray:
        if table is None:
            return _request(inputs[name], axes, kv_heads, b, kv_spans[b]).astype(np.float64)
        return _unpage(inputs[name], kv_heads, table[b], kv_spans[b].stop).astype(np.float64)

    def dequantised(codes: np.ndarray, name: str) -> np.ndarray:
        return rounded(codes * inputs[name].astype(float).reshape(kv_heads, 1, -1), query.dtype)

    for b, (own, seen) in enumerate(zip(q_spans, kv_spans, strict=True)):
        lq, lkv = own.stop - own.start, seen.stop - seen.start
        if not lq or not lkv:
            continue
        visible = in_sight(mode, p.pre_tokens, p.next_tokens, lq, lkv)
        if mask is not None and mode < 2:
            visible &= mask.reshape(-1, *mask.shape[-2:])[b % len(mask), :lq, :lkv] == 0
        q, k, v = queries("query", b), keys("key", b), keys("value", b)
        if "queryRope" in inputs:
            q, k = np.dstack([q, queries("queryRope", b)]), np.dstack([k, keys("keyRope", b)])
        if int8:
            q = q * queries("dequantScaleQuery", b)
            k, v = k * inputs["dequantScaleKey"], v * inputs["dequantScaleValue"]
        elif value.dtype == np.int8:
            k, v = dequantised(k, "dequantScaleKey"), dequantised(v, "dequantScaleValue")
        live, needed = visible.any(axis=1), visible.any(axis=0, keepdims=True).T
        for h in range(heads):
            g = h // (heads // kv_heads)
            scores = np.where(visible, p.scale * q[h] @ k[g].T, -np.inf)[live]
            total = np.logaddexp.reduce(scores, axis=1, keepdims=True)
            if "learnableSink" in inputs:
                total = np.logaddexp(total, float(inputs["learnableSink"][h]))
            weights = int8_weights(scores, total, _INT8_TILE) if int8 else np.exp(scores - total)
            result = weights @ np.where(needed, v[g], 0)
            _request(out, out_axes, heads, b, own)[h, live] = result
            _request(lse, lse_axes, heads, b, own)[h, live] = total
    return out, lse
