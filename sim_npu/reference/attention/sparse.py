"""The lightning indexer and sparse attention, one query at a time. Inputs go by slot name."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np

Inputs = Mapping[str, np.ndarray]


def _queries(inputs: Inputs, causal: bool) -> Iterator[tuple[tuple[int, ...], int, int]]:
    """Each query's index, its request, and how many positions it sees."""
    query, key = inputs["query"], inputs["key"]
    own, seen = inputs.get("actualSeqLengthsQuery"), inputs.get("actualSeqLengthsKey")
    rows: list[list[tuple[int, ...]]]
    if query.ndim == 3 and own is not None:
        rows = [[(t,) for t in range(*ends)] for ends in pairwise([0, *own])]
    else:
        counts = [query.shape[1]] * len(query) if own is None else own
        rows = [[(b, i) for i in range(count)] for b, count in enumerate(counts)]
    for b, indices in enumerate(rows):
        length = key.shape[1] if seen is None else seen[b] - (key.ndim == 3 and b and seen[b - 1])
        for i, index in enumerate(indices):
            yield index, b, max(length - len(indices) + i + 1, 0) if causal else length


def _rows(inputs: Inputs, name: str, b: int, positions: np.ndarray) -> np.ndarray:
    cache = inputs[name]
    if "blockTable" in inputs:
        page, row = np.divmod(positions, cache.shape[1])
        return cache[inputs["blockTable"][b, page], row, 0]
    if inputs["key"].ndim == 3:
        return cache[positions + (b and inputs["actualSeqLengthsKey"][b - 1]), 0]
    return cache[b, positions, 0]


def _blank(inputs: Inputs, causal: bool, shape: tuple[int, ...], fill: float) -> np.ndarray:
    """Packed rows that no request owns are unwritten, and so 0."""
    query = inputs["query"]
    out = np.full((*query.shape[:-2], *shape), float(fill))
    if query.ndim == 3:
        out[len(list(_queries(inputs, causal))) :] = 0
    return out


def indexer(inputs: Inputs, count: int, *, causal: bool) -> list[np.ndarray]:
    chosen, values = (_blank(inputs, causal, (1, count), fill) for fill in (-1, -np.inf))
    for index, b, visible in _queries(inputs, causal):
        keys = _rows(inputs, "key", b, np.arange(visible)).astype(float)
        terms = (inputs["query"][index].astype(float) @ keys.T).clip(0)
        weights, factors = inputs["weights"][index].astype(float), np.ones(1)
        if "keyDequantScale" in inputs:
            weights = (weights * inputs["queryDequantScale"][index]).astype(np.float16)
            terms = (terms / 1024).astype(np.float16)
            factors = _rows(inputs, "keyDequantScale", b, np.arange(visible))
        scores = weights.astype(float) @ terms.astype(float) * factors
        best = np.argsort(-scores, kind="stable")[:count]
        chosen[index][0, : len(best)], values[index][0, : len(best)] = best, scores[best]
    return [chosen, values]


def _unpacked(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rows of 656 bytes, as latents and then rotary keys."""
    scales = rows[:, 640:].copy().view(np.float32).repeat(128, axis=1)
    latents = (rows[:, :512] * scales).astype(dtype)  # The product is a float32.
    return np.hstack([latents, rows[:, 512:640].copy().view(dtype)]).astype(float)


def attention(inputs: Inputs, scale: float, block: int, *, causal: bool) -> list[np.ndarray]:
    """The output, each row's largest score, and its sum of weights."""
    query, heads = inputs["query"], inputs["query"].shape[-2]
    out = _blank(inputs, causal, (heads, 512), 0)
    peaks, sums = (_blank(inputs, causal, (heads,), 0) for _ in range(2))
    for index, b, visible in _queries(inputs, causal):
        entries = [*inputs["sparseIndices"][index][0, : -(-visible // block)].tolist(), -1]
        entries = entries[: [entry < 0 for entry in entries].index(True)]
        spread = (entry * block + step for entry in entries for step in range(block))
        positions = np.array([j for j in spread if j < visible], int)
        if not len(positions):
            peaks[index], sums[index] = (-2e38, 1) if visible else (0, 0)
            continue
        q, k = query[index].astype(float), _rows(inputs, "key", b, positions)
        if k.dtype == np.int8:
            v = (k := _unpacked(k, query.dtype))[:, :512]
        else:
            v = _rows(inputs, "value" if block > 4 else "key", b, positions).astype(float)
            q = np.hstack([q, inputs["queryRope"][index].astype(float)])
            k = np.hstack([k, _rows(inputs, "keyRope", b, positions)]).astype(float)
        scores = scale * q @ k.T
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        peaks[index], sums[index] = scores.max(axis=1), weights.sum(axis=1)
        out[index] = weights @ v / sums[index][:, None]
    return [out, *(np.expand_dims(each, -3) for each in (peaks, sums))]
