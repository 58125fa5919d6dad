"""Attention over one share of the keys, and the merging of such shares, in float64.

Departures from the textbook are inferred from reading the library, not observed on an NPU.
"""

from functools import partial

import numpy as np

from sim_npu.reference._numbers import Floats, mask_bias, rounded, wide

_TILE = 128
_MASK = 512


def ring_mla(
    query: np.ndarray,
    query_rope: np.ndarray,
    key: np.ndarray,
    key_rope: np.ndarray,
    value: np.ndarray,
    seq_len: np.ndarray,
    *,
    scale: float,
    mask: np.ndarray | None = None,
    prev_out: np.ndarray | None = None,
    prev_lse: np.ndarray | None = None,
    round_scores: bool = True,
) -> tuple[Floats, Floats]:
    """Attends packed queries to one chunk of keys, and merges with the result for earlier chunks.

    Args:
        query, query_rope: [Nq, H, D] and [Nq, H, R].
        key, key_rope, value: [Nk, Hk, width], where Hk divides H.
        seq_len: [B] lengths, or [2, B] with the queries' lengths first and the keys' second.
        mask: None for no mask. Else read as flat memory in rows of 512 and repeated along the
            diagonal, which starts top left; first multiplied by -3e38 if the query is bfloat16.
        prev_out, prev_lse: [Nq, H, D] and [H, Nq], or None for the first chunk.
        round_scores: round float16 scores after each step, as the device does. They may overflow.

    Returns:
        The output [Nq, H, D] and its log-sum-exp [H, Nq]. Rows that the device leaves unwritten
        (those of a sequence with no keys, and those no sequence owns) are the previous result's,
        or zero if there is none.
    """
    tokens, heads, _ = query.shape
    if heads % key.shape[1]:
        raise ValueError(f"key heads must divide query heads, got {key.shape[1]} and {heads}")
    table = np.atleast_2d(seq_len).astype(np.int32)[:2]
    counts, lengths = table[0].tolist(), table[-1].tolist()
    if table.min() < 0 or sum(counts) > tokens or sum(lengths) > min(len(key), len(value)):
        raise ValueError(
            f"lengths must be at least 0 and fit {tokens} queries and {len(key)} keys, "
            f"got sums of {sum(counts)} and {sum(lengths)} and a least of {table.min()}"
        )
    half = round_scores and query.dtype == np.float16
    narrow = partial(rounded, dtype=np.float16 if half else np.float64)

    out = np.zeros((tokens, heads, value.shape[-1])) if prev_out is None else wide(prev_out)
    lse = np.zeros((heads, tokens)) if prev_lse is None else wide(prev_lse)
    for b, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        for top in range(0, count if length else 0, _TILE):
            i = np.arange(top, min(top + _TILE, count))
            j = np.arange(length if mask is None else min(length, top + _TILE))
            bias = 0.0 if mask is None else _bias(mask, i, j)
            own, rows = sum(counts[:b]) + i, sum(lengths[:b]) + j
            for h in range(heads):
                g = h // (heads // key.shape[1])
                dots = wide(query[own, h]) @ wide(key[rows, g]).T
                dots += wide(query_rope[own, h]) @ wide(key_rope[rows, g]).T
                with np.errstate(invalid="ignore", over="ignore"):
                    scores = narrow(narrow(narrow(dots) * narrow(np.array(scale))) + bias)
                    peak = scores.max(axis=-1)
                    weights = np.exp(narrow(scores - peak[:, None]))
                    total = weights.sum(axis=-1)
                    part = weights @ wide(value[rows, g]) / total[:, None]
                    part_lse = peak + np.log(total)
                    if prev_out is not None:
                        part, part_lse = _merge(out[own, h], lse[h, own], part, part_lse)
                out[own, h], lse[h, own] = part, part_lse
    return out, lse


def fa_update(lse: np.ndarray, local_out: np.ndarray) -> Floats:
    """Merges partial results: lse [parts, R] and local_out [parts, R, D] give [R, D].

    The device subtracts no maximum and exponentiates in float32, so a row is NaN if one of its
    lse is above about 88.7 or all of them are far below zero. That is reproduced.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        weights = np.exp(wide(lse)).astype(np.float32)
        shares = wide(weights) / wide(weights.sum(axis=0))
        return (shares[..., None] * wide(local_out)).sum(axis=0)


def _merge(a: Floats, a_lse: Floats, b: Floats, b_lse: Floats) -> tuple[Floats, Floats]:
    lse = np.logaddexp(a_lse, b_lse)
    return np.exp(a_lse - lse)[:, None] * a + np.exp(b_lse - lse)[:, None] * b, lse


def _bias(mask: np.ndarray, i: np.ndarray, j: np.ndarray) -> Floats:
    """What is added for queries i and keys j; nothing left of the diagonal's 512-wide square."""
    offsets = i[:, None] % _MASK * _MASK + j % _MASK
    read = j // _MASK >= i[:, None] // _MASK
    if read.any() and (last := offsets[read].max()) >= mask.size:
        raise ValueError(f"mask must hold at least {last + 1} values, got {mask.size}")
    values = np.zeros(offsets.shape, np.float32)
    values[read] = mask.reshape(-1)[offsets[read]]
    return mask_bias(values, mask.dtype.name == "bfloat16")
