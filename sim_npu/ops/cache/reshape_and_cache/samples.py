"""Valid inputs for ReshapeAndCache, of chosen sizes or for a row of a case table."""

from typing import Any

import numpy as np

from sim_npu.ops.cache.reshape_and_cache.signature import WriteParams
from sim_npu.ops.define.protocol import Arrays, Case
from sim_npu.ops.define.samples import MAX_SAMPLE_TOKENS, lengths_array, normal
from sim_npu.tensor import cache_to_nz


def sample(
    p: WriteParams,
    rng: np.random.Generator,
    dtype: np.dtype,
    *,
    lengths: Any = (21, 4),
    heads: int | None = None,
    key_width: int | None = None,
    value_width: int | None = None,
    block_size: int = 128,
    blocks: int | None = None,
) -> Arrays:
    lengths = lengths_array(lengths, "lengths")
    tokens = int(lengths.sum())
    usual = (4, 128, 128) if p.compresses else (1, 512, 64)
    heads = usual[0] if heads is None else heads
    key_width = usual[1] if key_width is None else key_width
    if value_width is None:
        value_width = key_width if p.compresses else usual[2]
    if min(tokens, heads, key_width, value_width, block_size, 1 if blocks is None else blocks) < 1:
        raise ValueError("Every size, and the sum of the lengths, must be at least 1.")
    if blocks is None:
        blocks = tokens * (heads if p.compresses else 1) // block_size + 2
    if (capacity := blocks * block_size) > 2 * MAX_SAMPLE_TOKENS:
        raise ValueError(f"{blocks} blocks of {block_size} tokens are too large to generate.")
    sources, caches = {}, {}
    for source, width in zip(p.sources, (key_width, value_width), strict=False):
        sources[source] = normal(rng, (tokens, heads, width), dtype)
        cache = normal(rng, (blocks, block_size, 1 if p.compresses else heads, width), dtype)
        caches[f"{source}Cache"] = cache_to_nz(cache) if p.nz else cache
    if p.compresses:
        return sources | caches | _entries(rng, lengths, heads, capacity, p.averages)
    return sources | caches | {"slots": _slots(rng, tokens, capacity)}


def case_data(p: WriteParams, case: Case) -> Arrays:
    (tokens, heads, _), cache = case.descs["key"].shape, case.descs["keyCache"].shape
    capacity = cache[0] * cache[2 if p.nz else 1]
    if not p.compresses:
        indices = {"slots": _slots(case.rng, tokens, capacity)}
    else:
        lengths = case.draw("seqLen").clip(0)
        if case.kind("seqLen") == "customize":
            busy = min(len(lengths), max(capacity // heads, 1))  # Each head needs a slot.
            lengths = np.zeros_like(lengths)
            lengths[:busy] = case.rng.multinomial(tokens, np.full(busy, 1 / busy))
        indices = _entries(case.rng, lengths, heads, capacity, p.averages)
    return {slot: data for slot, data in indices.items() if case.kind(slot) == "customize"}


def _slots(rng: np.random.Generator, tokens: int, capacity: int) -> np.ndarray:
    """Distinct slots, then -1 if they run out."""
    slots = np.full(tokens, -1, np.int32)
    slots[:capacity] = rng.choice(capacity, min(tokens, capacity), replace=False)
    return slots


def _entries(
    rng: np.random.Generator, lengths: np.ndarray, heads: int, capacity: int, averages: bool
) -> dict[str, np.ndarray]:
    """Spans inside their sequences, and shuffled runs of slots that fit and do not overlap."""
    each = np.repeat(lengths, heads).astype(np.int64)
    most = each if each.sum() <= capacity else np.minimum(each, capacity // np.count_nonzero(each))
    counts = wins = rng.integers(np.minimum(most, 1), most + 1)
    extra = {}
    if averages:
        counts = np.where(rng.random(len(each)) < 0.25, most, counts)
        wins = np.minimum(each - counts + 1, each)
        offsets = rng.integers(0, each - wins + 1)
        extra["offsetIndex"] = np.where(counts == each, -1, offsets)
    order, slots = rng.permutation(len(each)), np.empty_like(each)
    gaps = np.sort(rng.integers(0, capacity - counts.sum() + 1, len(each)))
    slots[order] = np.cumsum(counts[order]) - counts[order] + gaps
    indices = {"slots": slots, "wins": wins, "seqLen": lengths} | extra
    return {slot: values.astype(np.int32) for slot, values in indices.items()}
