"""Valid inputs for shared-key attention, and the way from any inputs to its reference."""

from types import SimpleNamespace

import numpy as np

from sim_npu.ops.attention.lengths import running_totals
from sim_npu.ops.attention.listed.batch import KEY_LENGTHS, OFFSETS, Q_LENGTHS, Batch
from sim_npu.ops.attention.sequences import query_spread
from sim_npu.ops.attention.shared_key.schedule import RECORD, WIDTH, SharedKey
from sim_npu.ops.define import samples
from sim_npu.ops.define.protocol import Arrays
from sim_npu.reference.attention.shared_key import shared_key_attention


def draw(
    op: SharedKey,
    rng: np.random.Generator,
    dtype: np.dtype,
    size: SimpleNamespace,
    heads: int,
    scale: float,
) -> Arrays:
    """A ratio of 4 gets lists of `top_k` entries. `slots` is the width of any lists of slots."""
    arrays = op.sample_lengths(size)
    keys, packed = arrays[KEY_LENGTHS], OFFSETS in arrays
    queries = np.diff(arrays[OFFSETS]) if packed else arrays[Q_LENGTHS]
    lead = (queries.sum(),) if packed else (len(keys), queries.max())
    starts = arrays[OFFSETS][:-1] if packed else np.arange(len(keys)) * lead[-1]
    batch, top_k = Batch(starts, queries, keys), None
    q = samples.draw(rng, (*lead, heads, WIDTH), dtype, query_spread(scale, WIDTH))
    arrays |= {"q": q, "sinks": samples.draw(rng, (heads,), np.float32, (2, 9))}
    arrays["oriBlockTable"], arrays["oriKv"] = _window(op, rng, dtype, size.block_size, batch)
    _emphasise_edges(op, arrays, batch, scale)
    if op.cmp_ratio > 1:
        arrays["cmpBlockTable"], (arrays["cmpKv"],) = samples.paged_cache(
            rng, keys // op.cmp_ratio, [(WIDTH, dtype)], block_size=size.block_size
        )
        top_k = size.top_k if op.cmp_ratio == 4 else 0
    if top_k:
        arrays["cmpSparseIndices"] = lists = samples.draw(
            rng, (*lead, 1, top_k), np.int32, (-1, -1)
        )
        for row, p in zip(batch.row, batch.position, strict=True):
            entries = rng.permutation(max(p + 1, 0) // op.cmp_ratio)[:top_k]
            lists.reshape(-1, top_k)[row, : len(entries)] = entries
    if size.slots:
        arrays["oriSparseIndices"] = _slots(op, arrays, batch, size.slots)
    return arrays | {"metadata": RECORD.words(op.fields(arrays, len(keys), heads, top_k))}


def _window(
    op: SharedKey, rng: np.random.Generator, dtype: np.dtype, page: int, batch: Batch
) -> tuple[np.ndarray, np.ndarray]:
    """A table and a cache, without the pages that have left every window."""
    freed = (batch.keys - batch.queries - op.ori_win_left).clip(0) // page
    kept = batch.keys - freed * page
    pages, (cache,) = samples.paged_cache(rng, kept, [(WIDTH, dtype)], block_size=page)
    table = np.full((len(pages), max(-(-batch.keys.max() // page), 1)), -1, np.int32)
    for row, first, own in zip(table, freed, pages, strict=True):
        row[first : first + len(own)] = own[: len(row) - first]
    return table, cache


def _emphasise_edges(op: SharedKey, arrays: Arrays, batch: Batch, scale: float) -> None:
    """Head 0 favours the last key of its window and head 1 the first, so that a lost one shows."""
    real = batch.position >= 0
    p, owner, rows = batch.position[real], batch.owner[real], batch.row[real]
    edges = np.stack([p + op.ori_win_right, p - op.ori_win_left], axis=1)
    page, row = np.divmod(edges.clip(0, batch.keys[owner, None] - 1), arrays["oriKv"].shape[1])
    keys = arrays["oriKv"][arrays["oriBlockTable"][owner[:, None], page], row, 0]
    q = arrays["q"].reshape(-1, *arrays["q"].shape[-2:])
    samples.emphasise([own := q[rows, :2]], [keys], np.minimum(p + 1, 1024), scale)
    q[rows, :2] = own


def _slots(op: SharedKey, arrays: Arrays, batch: Batch, width: int) -> np.ndarray:
    """As for a block of drafts: each sees them all, and the window of the first."""
    page, first = arrays["oriKv"].shape[1], (batch.keys - batch.queries - op.ori_win_left).clip(0)
    positions = first[batch.owner, None] + np.arange(width)
    table = arrays["oriBlockTable"]
    pages = table[batch.owner[:, None], (positions // page).clip(0, table.shape[1] - 1)]
    slots = np.where(positions < batch.keys[batch.owner, None], pages * page + positions % page, -1)
    return slots[:, None].astype(np.int32)


def reference(op: SharedKey, inputs: Arrays, scale: float) -> list[np.ndarray]:
    """The reference takes packed queries, so padded ones are packed for it."""
    q, offsets = inputs["q"], inputs.get(OFFSETS)
    owned = np.ones(q.shape[:-2], bool)
    if offsets is None:
        counts = inputs.get(Q_LENGTHS, np.full(len(q), q.shape[1]))
        owned, offsets = np.arange(q.shape[1]) < counts[:, None], running_totals(counts)
    packed = shared_key_attention(
        q[owned],
        offsets,
        *(inputs[slot] for slot in (KEY_LENGTHS, "oriKv", "oriBlockTable", "sinks")),
        scale=scale,
        left=op.ori_win_left,
        right=op.ori_win_right,
        window_slots=inputs.get("oriSparseIndices"),
        entry_cache=inputs.get("cmpKv"),
        entry_table=inputs.get("cmpBlockTable"),
        ratio=op.cmp_ratio,
        entry_indices=inputs["cmpSparseIndices"][owned] if "cmpSparseIndices" in inputs else None,
    )
    results = [np.zeros((*owned.shape, *each.shape[1:])) for each in packed]
    for result, each in zip(results, packed, strict=True):
        result[owned] = each
    return results
