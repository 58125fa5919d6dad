"""The operators that only move data, one row at a time. Results keep their inputs' dtypes.

Arguments are never changed: in-place outputs come back as whole updated copies. A call that would
make the device reach outside a tensor has no right answer and raises `ValueError`.
"""

from collections.abc import Iterator

import numpy as np

from ._layout import lanes


def paged_cache_load(
    key_cache: np.ndarray,
    value_cache: np.ndarray,
    block_tables: np.ndarray,
    context_lens: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    seq_starts: np.ndarray | None = None,
    *,
    nz: bool,
    cumulative: bool = False,
) -> list[np.ndarray]:
    """Gathers sequences' cached rows into copies of `key` and `value`; other rows are kept.

    Args:
        key_cache, value_cache: [pages, S, H, D], or [pages, width / c, S, c] if `nz`.
        block_tables: [B, any] page numbers.
        context_lens: [B] rows per sequence, or [B + 1] output offsets if `cumulative`.
        key, value: [N, H, D], or [N, width] if `nz`.
        seq_starts: [B] first tokens, rounded down to a page; None to start at 0.
    """
    edges = (context_lens if cumulative else np.cumsum([0, *context_lens])).tolist()
    size = key_cache.shape[2 if nz else 1]
    outputs = [key.copy(), value.copy()]
    for b, table in enumerate(block_tables):
        first = 0 if seq_starts is None else int(seq_starts[b]) // size
        for j, row in enumerate(range(edges[b], edges[b + 1])):
            page = int(table[_within("a block table's column", first + j // size, len(table))])
            for cache, out in zip((key_cache, value_cache), outputs, strict=True):
                source = _slot(cache, page * size + j % size, nz)
                out[_within("an output row", row, len(out))] = source.reshape(out.shape[1:])
    return outputs


def reshape_and_cache(
    key: np.ndarray,
    value: np.ndarray | None,
    key_cache: np.ndarray,
    value_cache: np.ndarray | None,
    slots: np.ndarray,
    wins: np.ndarray | None = None,
    seq_len: np.ndarray | None = None,
    offset_index: np.ndarray | None = None,
    *,
    nz: bool = False,
) -> list[np.ndarray]:
    """Scatters rows into copies of the caches. The arguments given choose the mode.

    Args:
        key, value: [N, H, D]. With no value and no value cache, only keys are stored.
        key_cache, value_cache: [pages, S, H, D], or [pages, H * D / c, S, c] if `nz`, or
            [pages, S, 1, D] with `wins`.
        slots: [N], a negative one skipping its token; with `wins`, [B * H] first slots.
        wins, seq_len: [B * H] and [B]. Each head of each sequence keeps only its last `wins` rows.
        offset_index: [B * H]. Instead, the `wins` rows from here on are replaced by their mean.
    """
    outputs = []
    for source, cache in ((key, key_cache), (value, value_cache)):
        if source is None or cache is None:
            continue
        if wins is None or seq_len is None:
            writes = [(s, row) for s, row in zip(slots.tolist(), source, strict=True) if s >= 0]
        else:
            writes = list(_compress(source, slots, wins, seq_len, offset_index))
        outputs.append(cache.copy())
        for slot, row in writes:
            target = _slot(outputs[-1], slot, nz)
            target[...] = row.reshape(target.shape)
    return outputs


def scatter_pa_kv_cache(
    rows: np.ndarray, cache: np.ndarray, slots: np.ndarray, *, nz: bool, heads_first: bool
) -> np.ndarray:
    """One side of `reshape_and_cache`, for two more forms of cache.

    One with `heads_first` is [pages, H, S, D], and an NZ one may be [pages, H, D / c, S, c].
    """
    pages = cache.swapaxes(1, 2) if heads_first else cache
    merged = pages.reshape(len(pages), -1, *pages.shape[-2:])
    (updated,) = reshape_and_cache(rows, None, merged, None, slots, nz=nz)
    return updated.swapaxes(1, 2) if heads_first else updated.reshape(cache.shape)


def write_rows(
    cache: np.ndarray, slots: np.ndarray, rows: np.ndarray, nz_block: int, dtype: type | None = None
) -> np.ndarray:
    """A copy of flat memory with `rows` in `slots`, of which -1 skips. An `nz_block` of 0 is ND."""
    updated, width = cache.astype(dtype or cache.dtype, order="C"), rows.shape[-1]
    block, strip = (nz_block, lanes(cache)) if nz_block else (1, width)
    pages = updated.reshape(-1, width // strip, block, strip)
    for slot, row in zip(slots.ravel().tolist(), rows.reshape(slots.size, -1, strip), strict=True):
        if slot != -1:
            _slot(pages, slot, nz=True)[...] = row
    return updated


def scatter_nd_update(var: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    """A copy of `var` in which the slice that each row of `indices` [..., a] names is replaced.

    A row that starts with -1 is padding, and names none.
    """
    result = var.copy()
    for row in np.ndindex(indices.shape[:-1]):
        if indices[row][0] == -1:
            continue
        extents = zip(indices[row].tolist(), var.shape, strict=False)
        result[tuple(_within("an index", index, size) for index, size in extents)] = updates[row]
    return result


def scatter_rows(var: np.ndarray, indices: np.ndarray, update: np.ndarray) -> np.ndarray:
    """As `scatter_nd_update`, but a row of `indices` [n, m] is read as the digits of one number.

    A negative number names no slice, and `update` is read as flat memory.
    """
    result = var.reshape(-1, var[(0,) * indices.shape[1]].size).copy()
    for at, row in enumerate(indices.tolist()):
        number, width = 0, result.shape[1]
        for digit, base in zip(row, var.shape, strict=False):
            number = number * base + digit
        if number >= 0:
            result[number] = update.flat[at * width : (at + 1) * width]
    return result.reshape(var.shape)


def _compress(
    source: np.ndarray,
    slots: np.ndarray,
    wins: np.ndarray,
    seq_len: np.ndarray,
    offset_index: np.ndarray | None,
) -> Iterator[tuple[int, np.ndarray]]:
    """The slot and contents of every row that the window and average modes write."""
    lengths, heads = seq_len.tolist(), source.shape[1]
    _within("the sum of seq_len", sum(lengths), len(source) + 1)
    for entry, (slot, window) in enumerate(zip(slots.tolist(), wins.tolist(), strict=True)):
        b, h = divmod(entry, heads)
        length = lengths[b]
        rows = list(source[sum(lengths[:b]) :][:length, h])
        if offset_index is None:
            rows = rows[length - _within("a window", window, length + 1) :]
        elif (offset := int(offset_index[entry])) not in (-1, length) and window != 0:
            _within("an offset", offset, length)
            end = offset + _within("a window", window, length - offset + 1)
            rows[offset:end] = [np.array(rows[offset:end], np.float64).mean(0).astype(source.dtype)]
        yield from enumerate(rows, start=slot)


def _slot(cache: np.ndarray, slot: int, nz: bool) -> np.ndarray:
    """A view of one token's values."""
    size = cache.shape[2 if nz else 1]
    page, row = divmod(_within("a slot", slot, len(cache) * size), size)
    return cache[page, :, row] if nz else cache[page, row]


def _within(name: str, index: int, count: int) -> int:
    if not 0 <= index < count:
        raise ValueError(f"{name} must be 0 to {count - 1}, got {index}")
    return index
