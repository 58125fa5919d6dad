"""Pooling runs of tokens into entries, one entry at a time, for DeepSeek-V4 and GLM-5.3-Flash.

Request b owns rows `offsets[b]` to `offsets[b + 1] - 1`, and its first row is at position
`starts[b]`. With a ratio of r, entry g stands for tokens `g * r` to `g * r + r - 1`. A call gives
the entries that it finishes, packed in request order. No argument is changed.
"""

import numpy as np

from sim_npu.reference._numbers import Floats, Ints, softmax, wide
from sim_npu.reference._paging import paged_rows
from sim_npu.reference.norm import layer_norm, rms_norm
from sim_npu.reference.rope import rotary_mul


def finished_entries(starts: Ints, counts: Ints, ratio: int) -> list[tuple[int, int]]:
    """The request and number of each entry that is finished by `counts[b]` more tokens."""
    return [
        (b, g)
        for b, (start, count) in enumerate(zip(starts, counts, strict=True))
        for g in range(start // ratio, (start + count) // ratio)
    ]


def _requests(rows: Floats, offsets: Ints, counts: Ints | None) -> list[Floats]:
    counts = np.diff(offsets) if counts is None else counts
    return [rows[first : first + n] for first, n in zip(offsets[:-1], counts, strict=True)]


def _stored(cache: np.ndarray, table: np.ndarray, starts: Ints, requests: list[Floats]) -> Floats:
    """The cache once every token's row is in it, but for those that fall on page 0."""
    new, size = wide(cache), cache.shape[1]
    for b, rows in enumerate(requests):
        for p, row in enumerate(rows, starts[b]):
            if page := table[b, p // size]:
                new[page, p % size] = row
    return new


def _run(
    cache: np.ndarray, pages: np.ndarray, start: int, rows: Floats, g: int, ratio: int
) -> Floats:
    """The rows of entry g's tokens: from the cache before `start`, and from this call after."""
    first, end = g * ratio, (g + 1) * ratio
    earlier = paged_rows(cache, pages, range(first, min(end, start)))
    return np.vstack([earlier, rows[max(first - start, 0) : max(end - start, 0)]])


def _pooled(values: Floats, scores: Floats) -> Floats:
    """Each channel of `[n, D]` takes its own softmax over the n tokens."""
    return (softmax(scores.T)[0] * values.T).sum(axis=1)


def compressor(
    x: np.ndarray,
    wkv: np.ndarray,
    wgate: np.ndarray,
    cache: np.ndarray,
    ape: np.ndarray,
    norm_weight: np.ndarray,
    sin: np.ndarray,
    cos: np.ndarray,
    table: np.ndarray,
    offsets: Ints,
    starts: Ints,
    counts: Ints | None = None,
    *,
    epsilon: float,
    rotary_mode: str = "interleave",
) -> tuple[Floats, Floats]:
    """The finished entries `[E, D]`, with no spare rows, and the new state cache `[P, S, 2 W]`.

    x is `[T, h]`, of which request b brings its first `counts[b]` rows, or else all. The weights
    are `[W, h]`, the bias for each place in a run, `ape`, is `[r, W]`, and `norm_weight` is `[D]`.
    If W is 2 D, an entry pools the second half of its own tokens' channels with the first half of
    the previous run's. Row e of the tables `[at least E, w]` turns the last w channels of result e.
    """
    ratio, size = len(ape), len(norm_weight)
    requests = _requests(wide(x) @ np.vstack([wide(wkv), wide(wgate)]).T, offsets, counts)
    for b, rows in enumerate(requests):
        rows[:, len(wkv) :] += wide(ape)[(starts[b] + np.arange(len(rows))) % ratio]
    entries = finished_entries(starts, [len(rows) for rows in requests], ratio)
    out, turned = np.zeros((len(entries), size)), slice(size - sin.shape[1], size)
    for e, (b, g) in enumerate(entries):
        source = cache, table[b], starts[b], requests[b]
        run = _run(*source, g, ratio).reshape(ratio, 2, -1)[..., -size:]
        if len(wkv) > size and g > 0:
            run = np.vstack([_run(*source, g - 1, ratio).reshape(ratio, 2, -1)[..., :size], run])
        out[e] = rms_norm(_pooled(run[:, 0], run[:, 1]), norm_weight, epsilon)[0]
        out[e, turned] = rotary_mul(out[e, turned], wide(cos[e]), wide(sin[e]), rotary_mode)
    return out, _stored(cache, table, starts, requests)


def key_pool(
    x: np.ndarray,
    wk: np.ndarray,
    wgate: np.ndarray,
    ape: np.ndarray,
    cache: np.ndarray,
    table: np.ndarray,
    offsets: Ints,
    starts: Ints,
    norm_weight: np.ndarray | None = None,
    norm_bias: np.ndarray | None = None,
    *,
    epsilon: float = 1e-6,
) -> tuple[Floats, Floats]:
    """As `compressor` with W = D, but the result is neither normalised nor rotated.

    Instead each token's key is layer-normalised, if there are a weight and a bias `[D]`. The cache
    holds those keys, and the scores without `ape`.
    """
    keys, scores = wide(x) @ wide(wk).T, wide(x) @ wide(wgate).T
    if norm_weight is not None and norm_bias is not None:
        keys = layer_norm(keys, wide(norm_weight), wide(norm_bias), epsilon)
    requests = _requests(np.hstack([keys, scores]), offsets, None)
    entries = finished_entries(starts, np.diff(offsets), len(ape))
    out = np.zeros((len(entries), len(wk)))
    for e, (b, g) in enumerate(entries):
        values, gates = np.hsplit(_run(cache, table[b], starts[b], requests[b], g, len(ape)), 2)
        out[e] = _pooled(values, gates + wide(ape))
    return out, _stored(cache, table, starts, requests)


def compressor_metadata(
    cos: np.ndarray,
    sin: np.ndarray,
    offsets: Ints,
    starts: Ints,
    table: np.ndarray,
    *,
    page_size: int,
    ratio: int,
    rows: int,
    flat_slots: bool = False,
) -> tuple[Floats, Floats, np.ndarray]:
    """Each finished entry's cosines and sines `[rows, w]`, and its place in the cache of entries.

    The tables are `[positions, w]`, and an entry takes its first token's row. A place is the pair
    (page, row), or with `flat_slots` one number. Only the `len(starts)` first requests count, and
    none with a negative start. Spare rows turn by no angle, and their place is the last row of
    page -1. So is that of an entry which has no page above 0, or lies beyond the tables.
    """
    counts = np.where(np.less(starts, 0), 0, np.diff(offsets)[: len(starts)])
    cosines, sines = np.ones((rows, cos.shape[1])), np.zeros((rows, sin.shape[1]))
    places = np.tile([-1, page_size - 1], (rows, 1))
    for e, (b, g) in enumerate(finished_entries(starts, counts, ratio)[:rows]):
        block, row = divmod(g, page_size)
        if block < table.shape[1] and table[b, block] > 0 and g * ratio < len(cos):
            cosines[e], sines[e] = wide(cos[g * ratio]), wide(sin[g * ratio])
            places[e] = table[b, block], row
    return cosines, sines, (places @ [page_size, 1] if flat_slots else places).astype(np.int32)
