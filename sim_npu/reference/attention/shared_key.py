"""DeepSeek-V4's attention, in which one row is both key and value, one query at a time."""

from itertools import pairwise, takewhile

import numpy as np

from sim_npu.reference._numbers import Floats, Ints, softmax, wide
from sim_npu.reference._paging import paged_rows


def shared_key_attention(
    q: np.ndarray,
    offsets: Ints,
    lengths: Ints,
    window_cache: np.ndarray,
    window_table: np.ndarray,
    sinks: np.ndarray,
    *,
    scale: float,
    left: int = 127,
    right: int = 0,
    window_slots: np.ndarray | None = None,
    entry_cache: np.ndarray | None = None,
    entry_table: np.ndarray | None = None,
    ratio: int = 1,
    entry_indices: np.ndarray | None = None,
) -> tuple[Floats, Floats]:
    """The output `[T, H, D]` and its log-sum-exp `[T, H, 1]`, for packed queries `[T, H, D]`.

    Request b owns rows `offsets[b]` to `offsets[b + 1] - 1`, the last of its `lengths[b]` tokens.
    Caches are `[P, S, 1, D]`, tables `[B, n]` and lists `[T, 1, K]`. The query at position p takes
    one softmax over three things:

    1. Tokens p - left to p + right. `window_slots` replaces these with rows of the cache, up to
       its first negative value and at most `lengths[b]`, unless there are `entry_indices` too.
    2. The (p + 1) // ratio finished entries, or that many from the head of `entry_indices`.
    3. Its head's sink, which is an unscaled logit whose value is zero.

    Rows that no request owns, and those with p < 0, come out zero in both results.
    """
    out, lse = np.zeros(q.shape), np.zeros((*q.shape[:2], 1))
    for b, (start, end) in enumerate(pairwise(offsets)):
        length = int(lengths[b])
        for t in range(max(start, end - length), end):
            p = length - (end - t)
            if window_slots is None or entry_indices is not None:
                tokens = range(max(0, p - left), min(length - 1, p + right) + 1)
                keys = paged_rows(window_cache, window_table[b], tokens)[:, 0]
            else:
                slots = list(takewhile(lambda slot: slot >= 0, window_slots[t, 0, :length]))
                keys = paged_rows(window_cache, np.arange(len(window_cache)), slots)[:, 0]
            if entry_cache is not None and entry_table is not None:
                entries = _entries((p + 1) // ratio, entry_indices, t)
                keys = np.vstack([keys, paged_rows(entry_cache, entry_table[b], entries)[:, 0]])
            logits = np.hstack([scale * wide(q[t]) @ keys.T, wide(sinks)[:, None]])
            weights, lse[t] = softmax(logits)
            out[t] = weights[:, :-1] @ keys
    return out, lse


def _entries(finished: int, indices: np.ndarray | None, t: int) -> list[int]:
    """The entries that row t attends to. One that is listed twice counts twice."""
    entries = list(range(finished)) if indices is None else indices[t, 0, :finished].tolist()
    if not all(0 <= entry < finished for entry in entries):
        raise ValueError(f"Row {t} has {finished} finished entries, but lists {entries}.")
    return entries
