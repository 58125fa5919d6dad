"""The indexers and sparse attention, one query at a time. Inputs go by slot name."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

import numpy as np

from sim_npu.reference.quant import dynamic_quant

Inputs = Mapping[str, np.ndarray]
Index = tuple[int, ...]


def _requests(inputs: Inputs) -> Iterator[tuple[int, list[Index], int]]:
    """Each request's number, the indices of its queries, and how many keys it has."""
    query, key = inputs["query"], inputs["key"]
    own, seen = inputs.get("actualSeqLengthsQuery"), inputs.get("actualSeqLengthsKey")
    rows: list[list[Index]]
    if query.ndim == 3 and own is not None:
        rows = [[(t,) for t in range(*ends)] for ends in pairwise([0, *own])]
    else:
        counts = [query.shape[1]] * len(query) if own is None else own
        rows = [[(b, i) for i in range(count)] for b, count in enumerate(counts)]
    for b, indices in enumerate(rows):
        length = key.shape[1] if seen is None else seen[b] - (key.ndim == 3 and b and seen[b - 1])
        yield b, indices, length


def _queries(inputs: Inputs, causal: bool) -> Iterator[tuple[Index, int, int]]:
    """Each query's index, its request, and how many positions it sees."""
    for b, indices, length in _requests(inputs):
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


def _ranked(
    inputs: Inputs, queries: Iterable[tuple[Index, int, int]], count: int, padded: bool
) -> list[np.ndarray]:
    """Unless they are `padded`, rows that no request owns are unwritten, and so 0."""
    shape = *inputs["query"].shape[:-2], 1, count
    chosen, values = (np.full(shape, fill if padded else 0.0) for fill in (-1.0, -np.inf))
    for index, b, visible in queries:
        keys = _rows(inputs, "key", b, np.arange(visible)).astype(float)
        terms = (inputs["query"][index].astype(float) @ keys.T).clip(0)
        weights, factors = inputs["weights"][index].astype(float), np.ones(1)
        if "keyDequantScale" in inputs:
            weights = (weights * inputs["queryDequantScale"][index]).astype(np.float16)
            terms = (terms / 1024).astype(np.float16)
            factors = _rows(inputs, "keyDequantScale", b, np.arange(visible))
        scores = weights.astype(float) @ terms.astype(float) * factors
        best = np.argsort(-scores, kind="stable")[:count]
        chosen[index], values[index] = -1, -np.inf
        chosen[index][0, : len(best)], values[index][0, : len(best)] = best, scores[best]
    return [chosen, values]


def indexer(inputs: Inputs, count: int, *, causal: bool) -> list[np.ndarray]:
    return _ranked(inputs, _queries(inputs, causal), count, inputs["query"].ndim == 4)


def entry_indexer(
    inputs: Inputs,
    count: int,
    ratio: int,
    ranks: tuple[int, int, int],
    *,
    causal: bool,
    padded: bool,
) -> list[np.ndarray]:
    """A query sees a key whose last token is not after it. `ranks` say which keys are here."""
    (world, rank, turn), older, queries = ranks, dict(inputs), []
    for name, side in (("actualSeqLengthsQuery", "Q"), ("actualSeqLengthsKey", "K")):
        if f"cuSeqlens{side}" in inputs:
            older[name] = inputs[f"cuSeqlens{side}"][1:]
        elif f"seqused{side}" in inputs:
            older[name] = inputs[f"seqused{side}"]
    for b, indices, keys in _requests(older):
        indices = indices[: inputs["sequsedQ"][b]] if "sequsedQ" in inputs else indices
        keys = inputs["sequsedK"][b] if "sequsedK" in inputs else keys
        tokens = keys * ratio + (inputs["cmpResidualK"][b] if "cmpResidualK" in inputs else 0)
        tokens = inputs["causalSeqlensKvGlobal"][b] if "causalSeqlensKvGlobal" in inputs else tokens
        j = np.arange(keys)
        lasts = ((j // turn * world + rank) * turn + j % turn + 1) * ratio - 1
        for position, index in enumerate(indices, tokens - len(indices)):
            queries.append((index, b, int(np.sum(lasts <= position)) if causal else keys))
    return _ranked(older, queries, count, padded)


def pool_indexer(inputs: Inputs, topk: int, size: int, *, causal: bool) -> list[np.ndarray]:
    padded, queries, leftovers = inputs["query"].ndim == 4, [], {}
    for b, indices, pools in _requests(inputs):
        tokens, lasts = pools * size + inputs["poolTailK"][b], np.arange(1, pools + 1) * size - 1
        for position, index in enumerate(indices, tokens - len(indices)):
            queries.append((index, b, int(np.sum(lasts <= position)) if causal else pools))
            leftovers[index] = range(pools * size, tokens)
    chosen, values = (x[..., 0, :] for x in _ranked(inputs, queries, topk // size, padded))
    out = np.full((*chosen.shape[:-1], topk + size - 1), -1.0 if padded else 0.0)
    for index, left in leftovers.items():
        kept = [pool * size + step for pool in chosen[index] if pool >= 0 for step in range(size)]
        out[index] = [*kept, *[-1] * (topk - len(kept)), *left, *[-1] * (size - 1 - len(left))]
    return [out, values / np.sqrt(128)]


def quantised_tiles(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes, and a scale for each 128 channels."""
    tiles = [dynamic_quant(x[..., first : first + 128]) for first in range(0, x.shape[-1], 128)]
    codes, scales = zip(*tiles, strict=True)
    return np.concatenate(codes, axis=-1), np.stack(scales, axis=-1)


def _unpacked(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rows of 656 or 528 bytes, as latents and then any rotary keys."""
    scales = rows[:, -16:].copy().view(np.float32).repeat(128, axis=1)
    latents = (rows[:, :512] * scales).astype(dtype)  # The product is a float32.
    return np.hstack([latents, rows[:, 512:-16].copy().view(dtype)]).astype(float)


def attention(
    inputs: Inputs, scale: float, block: int, *, causal: bool, counts_unselected: bool = False
) -> list[np.ndarray]:
    """The output, each row's largest score, and its sum of weights."""
    query, heads = inputs["query"], inputs["query"].shape[-2]
    out = np.zeros((*query.shape[:-2], heads, 512))
    peaks, sums = np.zeros((2, *out.shape[:-1]))
    for index, b, visible in _queries(inputs, causal):
        entries = [*inputs["sparseIndices"][index][0, : -(-visible // block)].tolist(), -1]
        entries = entries[: [entry < 0 for entry in entries].index(True)]
        spread = (entry * block + step for entry in entries for step in range(block))
        positions = np.array([j for j in spread if j < visible], int)
        if not len(positions):
            most = inputs["sparseIndices"].shape[-1] * block if counts_unselected else 1
            peaks[index], sums[index] = -2e38 if visible else 0, min(most, visible)
            continue
        q, k = query[index].astype(float), _rows(inputs, "key", b, positions)
        if k.dtype == np.int8:
            v = (k := _unpacked(k, query.dtype))[:, :512]
        else:
            v = _rows(inputs, "value" if block > 4 else "key", b, positions).astype(float)
        if "queryRope" in inputs:
            q = np.hstack([q, inputs["queryRope"][index].astype(float)])
            k = np.hstack([k, _rows(inputs, "keyRope", b, positions)]).astype(float)
        scores = scale * q @ k.T
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        peaks[index], sums[index] = scores.max(axis=1), weights.sum(axis=1)
        out[index] = weights @ v / sums[index][:, None]
    return [out, *(np.expand_dims(each, -3) for each in (peaks, sums))]
