"""Valid inputs for PagedCacheLoad, of chosen sizes or for a row of a case table."""

from typing import Any

import numpy as np

from sim_npu.ops.cache.paged_cache_load.signature import LoadParams
from sim_npu.ops.define.protocol import Arrays, Case
from sim_npu.ops.define.samples import lengths_array, normal, paged_cache
from sim_npu.tensor import cache_to_nz


def sample(
    p: LoadParams,
    rng: np.random.Generator,
    dtype: np.dtype,
    *,
    lengths: Any = (130, 20),
    heads: int = 1,
    key_width: int = 512,
    value_width: int = 64,
    block_size: int = 128,
    blocks: int | None = None,
    table_width: int | None = None,
) -> Arrays:
    lengths = lengths_array(lengths, "lengths")
    tokens, widths = int(lengths.sum()), {"key": key_width, "value": value_width}
    if min(tokens, heads, key_width, value_width, block_size) < 1:
        raise ValueError("Every size, and the sum of the lengths, must be at least 1.")
    starts = (np.arange(1, len(lengths) + 1) % 3 * block_size * p.has_seq_starts).astype(np.int32)
    table, pools = paged_cache(
        rng,
        starts + lengths,
        [(heads * width, dtype) for width in widths.values()],
        block_size=block_size,
        blocks=blocks,
        table_width=table_width,
    )
    caches, rows = {}, {}
    for (side, width), pool in zip(widths.items(), pools, strict=True):
        pool = pool.reshape(-1, block_size, heads, width)
        caches[f"{side}Cache"] = cache_to_nz(pool) if p.nz else pool
        rows[side] = normal(rng, (tokens, heads * width) if p.nz else (tokens, heads, width), dtype)
    indices = {"blockTables": table, "contextLens": _context_lens(p, lengths)}
    return caches | indices | rows | ({} if p.nz else {"seqStarts": starts})


def case_data(p: LoadParams, case: Case) -> Arrays:
    """Block ids, lengths and starts that stay inside the cache, the table and the outputs."""
    rng, cache = case.rng, case.descs["keyCache"].shape
    (batch, width), size = case.descs["blockTables"].shape, cache[2 if p.nz else 1]
    lengths = rng.multinomial(case.descs["key"].shape[0], np.full(batch, 1 / batch))
    if case.kind("contextLens") != "customize":
        given = case.draw("contextLens").astype(np.int64)
        lengths = np.diff(given) if p.is_seq_lens_cumsum_mode else given
    room = np.full(batch, width)
    if p.has_seq_starts and case.kind("seqStarts") != "customize":
        room = (width - case.draw("seqStarts") // size).clip(0, width)
    lengths = lengths.clip(0, room * size)
    indices = {
        "blockTables": rng.integers(0, cache[0], (batch, width), np.int32),
        "contextLens": _context_lens(p, lengths),
    }
    if p.has_seq_starts:
        spare = width + -lengths // size
        indices["seqStarts"] = (rng.integers(0, spare + 1) * size).astype(np.int32)
    return {slot: data for slot, data in indices.items() if case.kind(slot) == "customize"}


def _context_lens(p: LoadParams, lengths: np.ndarray) -> np.ndarray:
    return np.array([0, *np.cumsum(lengths)] if p.is_seq_lens_cumsum_mode else lengths, np.int32)
