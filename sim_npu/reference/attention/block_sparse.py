"""Causal attention over the blocks of keys that each query has chosen, one query at a time."""

from itertools import pairwise, product

import numpy as np

from sim_npu.reference._numbers import Floats, Ints, softmax, wide
from sim_npu.reference._paging import paged_rows


def block_sparse_attention(
    q: np.ndarray,
    offsets: Ints,
    lengths: Ints,
    key_cache: np.ndarray,
    value_cache: np.ndarray,
    table: np.ndarray,
    block_indices: np.ndarray,
    block_counts: np.ndarray,
    *,
    scale: float,
    block: int = 128,
) -> tuple[Floats, Floats]:
    """The output `[T, H, D]` and its log-sum-exp `[T, H, 1]`, for packed queries `[T, H, D]`.

    Request b owns rows `offsets[b]` to `offsets[b + 1] - 1`, the last of its `lengths[b]` tokens.
    Caches are `[P, S, Hkv, D]`. Under key head n, row t sees the first `block_counts[n, t]` blocks
    of `block_indices` `[Hkv, T, K]`, as far as its own position. Block i is the request's tokens
    from `i * block` on, whatever the page size. A row that sees nothing is zero in both results.
    """
    out, lse = np.zeros((*q.shape[:2], value_cache.shape[3])), np.zeros((*q.shape[:2], 1))
    groups = np.arange(q.shape[1]).reshape(key_cache.shape[2], -1)
    for b, (start, end) in enumerate(pairwise(offsets)):
        for t, (n, heads) in product(range(start, end), enumerate(groups)):
            position = lengths[b] - (end - t)
            chosen = block_indices[n, t, : block_counts[n, t]].tolist()
            tokens = (i * block + step for i in chosen for step in range(block))
            if seen := [j for j in tokens if 0 <= j <= position]:
                k, v = (paged_rows(c[:, :, n], table[b], seen) for c in (key_cache, value_cache))
                weights, lse[t, heads] = softmax(scale * wide(q[t, heads]) @ k.T)
                out[t, heads] = weights @ v
    return out, lse
