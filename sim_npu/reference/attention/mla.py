"""Multi-head latent attention in float64: the answer that kernels are measured against.

Both functions follow the device where it departs from textbook attention (which keys a query
sees, how masks are addressed, how INT8 probabilities are quantised) and otherwise round nothing.
Those departures are inferred from reading the library, not observed on an NPU. A call that would
make the device read outside a tensor has no right answer and raises `ValueError`.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from sim_npu.reference._numbers import Floats, int8_weights, mask_bias, softmax, wide

Counts = Sequence[int] | np.ndarray

_TILE = 128  # The device walks queries and keys in tiles of this many.
_PER_TOKEN_HEADS = 128
_PER_TOKEN_INT8_TILE = 512
_PREFILL_FREE_MASK = 512


def paged(
    query: np.ndarray,
    query_rope: np.ndarray,
    kv_cache: np.ndarray,
    kv_cache_rope: np.ndarray,
    block_tables: np.ndarray,
    context_lens: Counts,
    *,
    scale: float,
    cache: Literal["nd", "nz", "int8"] = "nd",
    q_seqlen: Counts | None = None,
    mask: np.ndarray | None = None,
    mask_kind: Literal["spec", "free"] | None = None,
    qk_descale: np.ndarray | None = None,
    pv_descale: np.ndarray | None = None,
    mask_use_status: Counts | None = None,
) -> tuple[Floats, Floats]:
    """Attends new tokens to a paged cache of latents, which are both keys and values.

    What a query sees depends on the path the device takes. With 128 heads, or an INT8 cache and
    several queries in some sequence, it works *per token*: attention is causal except where
    `mask_use_status` is 0, and the mask is never read. Otherwise every query sees its whole
    sequence, the mask is added to the scores (not for INT8), and `mask_use_status` is ignored.

    Args:
        query, query_rope: [T, H, C] and [T, H, R], the sequences' queries back to back.
        kv_cache, kv_cache_rope: N pages of S tokens: [N, S, 1, width] if `cache` is "nd", else
            [N, width / w, S, w]. Only the rows in use are read.
        block_tables: [B, any] page numbers.
        context_lens: [B] keys per sequence, the new tokens included.
        q_seqlen: [B] queries per sequence; one each by default.
        mask: read as flat memory, in rows of max(context_lens) for "spec" and of 128 for "free".
        qk_descale, pv_descale: [H] each, for "int8".

    Returns:
        The output [T, H, C] and the scores' log-sum-exp [T, H, 1]. Rows that the device leaves
        unwritten (those of empty sequences, and those no sequence owns) are zero.
    """
    tokens, heads, width = query.shape
    lengths = _ints(context_lens)
    counts = [1] * len(lengths) if q_seqlen is None else _ints(q_seqlen)
    statuses = [1] * len(lengths) if mask_use_status is None else _ints(mask_use_status)
    starts = _starts(counts, tokens)

    int8 = cache == "int8"
    per_token = heads == _PER_TOKEN_HEADS or (int8 and max(counts) > 1)
    if per_token or int8:
        mask_kind = None
    qk_gain = pv_gain = np.ones((heads, 1))
    if int8:
        qk_gain = wide(_given("qk_descale", qk_descale)).reshape(heads, 1)
        pv_gain = wide(_given("pv_descale", pv_descale)).reshape(heads, 1)
    longest = max(lengths)

    out, lse = np.zeros((tokens, heads, width)), np.zeros((tokens, heads, 1))
    for b, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        if length == 0 or count == 0:
            continue
        causal = per_token and statuses[b] != 0
        if length < (count if causal else 1):
            raise ValueError(f"sequence {b} has {count} queries but only {length} keys")
        latent = _gather(kv_cache, block_tables[b], length, nz=cache != "nd")
        rope = _gather(kv_cache_rope, block_tables[b], length, nz=cache != "nd")
        for i in range(count):
            t = starts[b] + i
            seen = length - count + i + 1 if causal else length
            scores = qk_gain * (wide(query[t]) @ latent[:seen].T)
            scores = scale * (scores + wide(query_rope[t]) @ rope[:seen].T)
            if mask_kind == "spec":
                scores += _read_mask(_given("mask", mask), t * longest, length)
            elif mask_kind == "free":
                scores += _free_bias(_given("mask", mask), b, i, length, count)
            weights, lse[t] = softmax(scores)
            if int8:
                tile = _PER_TOKEN_INT8_TILE if per_token else _TILE
                weights = int8_weights(scores, lse[t], tile)
            out[t] = pv_gain * (weights @ latent[:seen])
    return out, lse


def prefill(
    query: np.ndarray,
    query_rope: np.ndarray,
    key: np.ndarray,
    key_rope: np.ndarray,
    value: np.ndarray,
    q_seqlen: Counts,
    kv_seqlen: Counts,
    *,
    heads: int,
    kv_heads: int,
    scale: float,
    mask_kind: Literal["free", "causal", "swa"] | None = None,
    mask: np.ndarray | None = None,
    window: int = 0,
) -> Floats:
    """Attends whole prompts to keys and values that are already expanded per head.

    Args:
        query, query_rope: [T, H, D] and [T, H, R], or with the last two axes merged.
        key, key_rope, value: [rows, Hk, width] or [B, any, Hk * width]. Sequences start
            max(kv_seqlen) rows apart if the first axis is B * max(kv_seqlen) long, and are
            otherwise packed back to back, even in the second shape.
        q_seqlen, kv_seqlen: [B] queries and keys per sequence.
        mask_kind: "causal" needs no mask, and rounds a cached prefix down to a multiple of 128.
            "free" repeats a [512, 512] mask along the diagonal. "swa" reads `mask[i, j]`.
        mask: added to the scores; first multiplied by -3e38 if the query is bfloat16.
        window: for "swa". It only skips whole tiles; the exact window comes from the mask.

    Returns:
        An array of the query's shape. Rows that the device leaves unwritten are zero, and those
        of a query that is left with no key are NaN.
    """
    if heads % kv_heads:
        raise ValueError(f"kv_heads must divide heads, got {kv_heads} and {heads}")
    shape, bfloat16 = query.shape, query.dtype.name == "bfloat16"
    counts, lengths = _ints(q_seqlen), _ints(kv_seqlen)
    starts, longest, group = _starts(counts, len(query)), max(lengths), heads // kv_heads
    padded = len(key) == len(lengths) * longest

    query, query_rope = (x.reshape(len(x), heads, -1) for x in (query, query_rope))
    key, value = (x.reshape(-1, kv_heads, query.shape[-1]) for x in (key, value))
    key_rope = key_rope.reshape(-1, kv_heads, query_rope.shape[-1])

    out = np.zeros(query.shape)
    for b, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        if length == 0 or count == 0:
            continue
        first = b * longest if padded else sum(lengths[:b])
        if not 0 <= first < first + length <= len(key):
            raise ValueError(
                f"sequence {b} needs key rows {first} to {first + length - 1}, "
                f"but there are {len(key)}"
            )
        own, rows = slice(starts[b], starts[b] + count), slice(first, first + length)
        prefix = (length - count) // _TILE * _TILE if mask_kind == "causal" else 0
        for h in range(heads):
            q = np.hstack([wide(query[own, h]), wide(query_rope[own, h])])
            k = np.hstack([wide(key[rows, h // group]), wide(key_rope[rows, h // group])])
            v = wide(value[rows, h // group])
            for top in range(0, count, _TILE):
                i = np.arange(top, min(top + _TILE, count))
                j = _prefill_keys(mask_kind, top, prefix, length, window)
                scores = scale * (q[i] @ k[j].T)
                if mask_kind == "causal":
                    scores[np.arange(j.stop) > i[:, None] + prefix] = -np.inf
                elif mask_kind == "free":
                    corner = top - top % _PREFILL_FREE_MASK
                    patch = _given("mask", mask)[i - corner, : j.stop - corner]
                    scores[:, corner:] += mask_bias(patch, bfloat16)
                elif mask_kind == "swa":
                    scores += mask_bias(_given("mask", mask)[i, j], bfloat16)
                out[starts[b] + i, h] = softmax(scores)[0] @ v[j] if scores.size else np.nan
    return out.reshape(shape)


def _gather(pool: np.ndarray, table: np.ndarray, length: int, *, nz: bool) -> Floats:
    """One sequence's cache rows, [length, width]. The rest of the pool is not touched."""
    if nz:
        pool = pool.transpose(0, 2, 1, 3)
    needed = math.ceil(length / pool.shape[1])
    pages = table[:needed]
    if len(pages) < needed:
        raise ValueError(f"{length} keys need {needed} pages, but the table lists {len(pages)}")
    if (stray := pages[(pages < 0) | (pages >= len(pool))]).size:
        raise ValueError(f"page numbers must be 0 to {len(pool) - 1}, got {stray[0]}")
    return wide(pool[pages].reshape(needed * pool.shape[1], -1)[:length])


def _read_mask(mask: np.ndarray, offset: int, count: int) -> Floats:
    """Values at a flat offset: the device ignores a paged mask's declared shape."""
    if offset + count > mask.size:
        raise ValueError(f"mask must hold at least {offset + count} values, got {mask.size}")
    return wide(mask.reshape(-1)[offset : offset + count])


def _free_bias(mask: np.ndarray, b: int, i: int, length: int, count: int) -> Floats:
    """What a "free" mask adds for query i of sequence b. It covers at most the last two tiles."""
    slab = b * mask[0].size if mask.ndim == 3 else 0
    tail = (length - 1) % _TILE + 1
    last = length - tail
    row = slab + (tail - 1 + i) * _TILE
    bias = np.zeros(length)
    bias[last:] = _read_mask(mask, row, tail)
    if last > 0 and tail < count - 1:
        bias[last - _TILE : last] = _read_mask(mask, row + _TILE * _TILE, _TILE)
    return bias


def _prefill_keys(mask_kind: str | None, top: int, prefix: int, length: int, window: int) -> slice:
    """The keys visited for the tile of queries that starts at `top`."""
    if mask_kind is None:
        return slice(0, length)
    first = top - math.ceil(window / _TILE) * _TILE if mask_kind == "swa" else 0
    return slice(max(first, 0), max(min(top + prefix + _TILE, length), 0))


def _starts(counts: list[int], tokens: int) -> list[int]:
    """Each sequence's first query row."""
    if min(counts) < 0 or sum(counts) > tokens:
        raise ValueError(
            f"query counts must be at least 0 and sum to at most the query's {tokens} rows, "
            f"got a least of {min(counts)} and a sum of {sum(counts)}"
        )
    return _ints(np.cumsum([0, *counts[:-1]]))


def _ints(values: Counts) -> list[int]:
    return [int(value) for value in np.ravel(values)]


def _given(name: str, array: np.ndarray | None) -> np.ndarray:
    if array is None:
        raise ValueError(f"this mode reads {name}, got None")
    return array
