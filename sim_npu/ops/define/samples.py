"""Pieces from which operators build valid random inputs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

SCORE_SPREAD = 3.0
"""The standard deviation of attention scores. A flat softmax would hide a wrong or missing key."""

GAINS = (0.5, 1.5)
"""The range of a norm's weights."""

MAX_SAMPLE_TOKENS, MAX_SAMPLE_VALUES = 1 << 23, 1 << 28


class UnknownSize(ValueError):
    """A sample is asked for with a size that its operator does not have."""


def normal(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: Any, spread: float = 1.0
) -> np.ndarray:
    values = rng.standard_normal(shape, np.float32)
    values *= spread
    return values.astype(dtype)


def lengths_array(values: Any, name: str, batch: int | None = None) -> np.ndarray:
    """Lengths as int32 `[batch]`; one number serves every sequence."""
    array = np.atleast_1d(values)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu" or array.min() < 0:
        raise ValueError(f"{name} must be whole numbers, none negative, got {values!r}.")
    if batch is not None:
        if array.size not in (1, batch):
            raise ValueError(f"{name} must have 1 or {batch} entries, got {array.size}.")
        array = np.broadcast_to(array, batch)
    if (total := sum(array.tolist())) > MAX_SAMPLE_TOKENS:
        raise ValueError(f"{name} add up to {total}; at most {MAX_SAMPLE_TOKENS} are generated.")
    return array.astype(np.int32)


def paged_cache(
    rng: np.random.Generator,
    lengths: np.ndarray,
    parts: Sequence[tuple[int, np.dtype]],
    *,
    block_size: int,
    blocks: int | None = None,
    table_width: int | None = None,
    shared_blocks: int = 0,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """A block table over shuffled blocks, and an ND cache for each `(width, dtype)` of `parts`.

    All sequences share their first `shared_blocks` blocks. Rows that no sequence attends hold NaN
    (int8: -128), and unused table entries hold -1.
    """
    pages = -(-lengths // block_size)
    shared = min(shared_blocks, int(pages.max()))
    needed = shared + int(np.maximum(pages - shared, 0).sum())
    blocks = needed + 1 if blocks is None else blocks
    width = max(int(pages.max()), 1) if table_width is None else table_width
    if blocks < max(needed, 1) or width < max(pages.max(), 1):
        raise ValueError(
            f"These lengths need {needed} blocks and a table {pages.max()} wide, "
            f"got blocks={blocks} and table_width={width}."
        )
    if max(blocks * block_size, len(lengths) * width) > 2 * MAX_SAMPLE_TOKENS:
        raise ValueError(f"blocks={blocks} or table_width={width} is too large to generate.")
    free = iter(rng.permutation(blocks).tolist())
    prefix = [next(free) for _ in range(shared)]
    table = np.full((len(lengths), width), -1, np.int32)
    filled = np.zeros(blocks, int)
    for row, length, count in zip(table, lengths, pages, strict=True):
        row[:count] = prefix[:count] + [next(free) for _ in range(count - shared)]
        rows = np.minimum(length - block_size * np.arange(count), block_size)
        filled[row[:count]] = np.maximum(filled[row[:count]], rows)
    caches = []
    for columns, dtype in parts:
        int8 = dtype == np.int8
        cache = np.full((blocks, block_size, 1, columns), dtype.type(-128 if int8 else np.nan))
        for block in np.flatnonzero(filled):
            shape = (filled[block], 1, columns)
            values = rng.integers(-127, 128, shape, np.int8) if int8 else normal(rng, shape, dtype)
            cache[block, : filled[block]] = values
        caches.append(cache)
    return table, caches


def edge_positions(seen: np.ndarray, heads: int, block_size: int) -> np.ndarray:
    """`[tokens, heads or fewer]`: keys that are easily lost, for tokens that see so many."""
    last = np.maximum(seen - 1, 0)
    page = last // block_size * block_size
    edges = last, 0 * last, page, page - 1, 0 * last + block_size - 1, 0 * last + block_size
    return np.stack(edges, 1).clip(0, last[:, None])[:, : max(heads // 2, min(heads, 2))]


def emphasise(
    queries: Sequence[np.ndarray], keys: Sequence[np.ndarray], seen: np.ndarray, scale: float
) -> None:
    """Makes the first heads each give most of their weight to one key, so that losing it shows.

    `queries` are parts `[tokens, H, width]`, and `keys` the matching parts `[tokens, n, width]`.
    """
    wide = [np.nan_to_num(part.astype(np.float32)) for part in keys]
    count, squares = wide[0].shape[1], sum(np.square(part).sum(-1) for part in wide)
    now = sum(
        (q[:, :count].astype(np.float32) * k).sum(-1) for q, k in zip(queries, wide, strict=True)
    )
    others = SCORE_SPREAD * np.sqrt(2 * np.log(np.maximum(seen, 1)))[:, None]
    gain = ((others + SCORE_SPREAD) / max(scale, 1e-3) - now) / np.maximum(squares, 1)
    for query, key in zip(queries, wide, strict=True):
        query[:, :count] = query[:, :count].astype(np.float32) + gain[..., None] * key


def emphasise_edges(
    queries: Sequence[np.ndarray],
    caches: Sequence[np.ndarray],
    tables: np.ndarray,
    seen: np.ndarray,
    scale: float,
) -> None:
    """`emphasise`, for ND caches `[blocks, block size, key heads, width]` and a table a token."""
    heads, (_, size, key_heads, _) = queries[0].shape[1], caches[0].shape
    page, row = np.divmod(edge_positions(seen, heads, size), size)
    at = np.take_along_axis(tables, page, 1), row, np.arange(row.shape[1]) * key_heads // heads
    emphasise(queries, [cache[at] for cache in caches], seen, scale)


def draw(
    rng: np.random.Generator, shape: Sequence[int], dtype: Any, fill: float | Sequence[float] = 1.0
) -> np.ndarray:
    """Uniform in a range, both ends included, or normal with a spread. Integers have a range."""
    shape, dtype = tuple(shape), np.dtype(dtype)
    check_shapes({"a tensor": list(shape)}, [shape])
    if dtype.kind in "iub":
        small = (-127, 127) if dtype.kind == "i" else (0, 1)
        low, high = fill if isinstance(fill, Sequence) else small
        return rng.integers(int(low), int(high) + 1, shape, dtype)
    if isinstance(fill, Sequence):
        return rng.uniform(fill[0], fill[1], shape).astype(dtype)
    return normal(rng, shape, dtype, fill)


def check_shapes(sizes: Mapping[str, Any], shapes: Iterable[Sequence[int]]) -> None:
    """Refuses an empty or huge sample."""
    if any(min(shape, default=1) < 1 or math.prod(shape) > MAX_SAMPLE_VALUES for shape in shapes):
        got = ", ".join(f"{name}={size}" for name, size in sizes.items())
        raise ValueError(
            f"Sizes must be positive, and make at most {MAX_SAMPLE_VALUES} values, got {got}."
        )


def rotations(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype, width: int = 64
) -> dict[str, np.ndarray]:
    """`cos` and `sin`, `[*shape, width]`. The halves differ, so that mixing them up shows."""
    angles = draw(rng, (*shape, width), float, (-np.pi, np.pi))
    return {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}
