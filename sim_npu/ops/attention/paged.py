"""Launching the paged kernel so that a serving loop keeps meeting shapes that it has compiled.

Every eager `jax.numpy` call on a new shape compiles, so padding and slicing are NumPy on the host,
and one small program on a card. Padding costs no attention work: a padded query sees no key, and
the kernel's loops run only over the pages in use.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from sim_npu.gate import Call
from sim_npu.kernels import Bits, mla_decode
from sim_npu.kernels.attention.grouped import grouped_decode
from sim_npu.kernels.core.bits import aligned_empty
from sim_npu.kernels.core.platforms import on_card
from sim_npu.kernels.core.programs import make_room
from sim_npu.kernels.core.shares import in_shares
from sim_npu.ops.attention.arrays import padded_indices, regrouped
from sim_npu.ops.attention.biases import Biases
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define.protocol import Cost, sequences
from sim_npu.ops.define.remembering import by_values
from sim_npu.ops.define.rows import as_operand, in_tiles, resized
from sim_npu.tensor.buffer import Data, bucket

_MAX_GROUPS = 256
"""Groups per kernel call. Larger batches loop here, which bounds shapes and temporary memory."""
_TABLE_WIDTH = 1024
"""The narrowest padded table: 131072 tokens in 128-token pages, at 4 KiB a sequence."""
_FEWEST_QUERIES = 4
_SHARED_ROWS = 128
"""Queries of a sequence share loaded keys up to this many rows; beyond it, arithmetic dominates."""
_SMALL_POOL = 64
"""A pool of fewer pages is copied into one of this size, so that they all share a program."""
_DECODE_INTENSITY = 128
"""FLOPs for each byte. Paged attention above it has so many queries that it runs as a prefill."""
_NO_ROW = 2**31 - 1
_first_sizes: dict[Any, int] = {}


def attention_kind(call: Call, cost: Cost, wide: str) -> str:
    """The kind of work of attention that may be paged. `wide` is that of heads as wide as MLA's."""
    query, paged = call[call.signature.inputs[0].name].shape, sequences(call)
    if wide and paged and query[-1] >= 512 and len(query) > 2:
        return wide
    decodes = paged and cost.flops / max(cost.bytes, 1) < _DECODE_INTENSITY
    return "attention_decode" if decodes else "attention_prefill"


def attend_paged(
    q: Bits,
    q_rope: Bits | None,
    kv: Bits,
    kv_rope: Bits | None,
    table: np.ndarray,
    counts: np.ndarray,
    visible: np.ndarray,
    *,
    stays: bool,
    biases: Biases | None = None,
    per_token: Mapping[str, Data] | None = None,
    **options: Any,
) -> tuple[Bits, Any]:
    """Paged attention for queries that are packed sequence by sequence.

    q, q_rope: `[tokens or more, H, width]`. table: `[B, any]`, checked wherever it is used.
    q_rope and kv_rope are `None` for a fused cache.
    counts: `[B]` queries per sequence. visible: `[tokens]` keys that each query sees.
    stays: whether the operands are on a card, where the results then stay.
    options: as `kernels.mla_decode` takes them.
    per_token: those of its options that have a row for each query.
    Returns the output `[tokens, H, C]` and the float32 log-sum-exp `[tokens, H]`.
    """
    tokens, (given, heads, _) = len(visible), q.shape
    size = min(bucket(max(counts.tolist()), step=2), max(1, _SHARED_ROWS // heads))
    owner, place = _group(counts, size)
    block_size = kv.shape[1 if options.get("layout", "nd") == "nd" else 2]
    pages = -(-max(visible.tolist()) // block_size)
    if _is_shared(kv) and "values" not in options:
        table, kv, kv_rope = _compacted(table[:, :pages], kv, kv_rope)
    by_query = {"q": q, "q_rope": q_rope, **(per_token or {})}
    if biases is not None:
        by_query["bias"] = biases.rows

    def launch(first: int, rows: slice) -> tuple[Bits, Any]:
        """Runs the groups from `first` on, which hold these token rows."""
        owners = owner[first : first + _MAX_GROUPS]
        # A card copies its queries to pad them, so there every power of two is a shape of its own.
        batch, where = bucket(len(owners), step=2 if stays else 4), place[rows] - first * size
        lead = (batch,) if size == 1 else (batch, size)
        exact = size == 1 and batch == tokens == given == (q_rope or q).shape[0]

        def spread(array: Any, padding: int = 0) -> Any:
            padded = aligned_empty((batch * size, *array.shape[1:]), array.dtype)
            padded.fill(padding)
            padded[where] = np.asarray(array)[rows]
            return padded.reshape(*lead, *array.shape[1:])

        own: dict[str, Any]
        if exact:
            own = dict(by_query)
        elif stays:
            own = regrouped(by_query, spread(np.arange(tokens, dtype=np.int32), _NO_ROW))
        else:
            own = jax.tree.map(spread, by_query)
        if biases is not None:
            own["bias_start"] = padded_indices(biases.starts[owners], batch)
        tables = np.zeros((batch, bucket(pages, _TABLE_WIDTH)), np.int32)
        tables[: len(owners), :pages] = table[owners, :pages]
        seen = visible.astype(np.int32) if exact else spread(visible.astype(np.int32))
        own |= {"block_table": tables, "lengths": seen, **options}
        out, lse = mla_decode(kv=kv, kv_rope=kv_rope, return_lse=True, **own)
        if exact:
            return out, lse
        if stays:
            return regrouped((out, lse), where.astype(np.int32), len(lead))
        bits = np.asarray(out.array).reshape(batch * size, heads, -1)[where]
        return Bits(bits, out.dtype), np.asarray(lse).reshape(batch * size, heads)[where]

    if len(owner) <= _MAX_GROUPS:
        return launch(0, slice(0, tokens))
    firsts = range(0, len(owner), _MAX_GROUPS)
    edges = [*np.searchsorted(place, np.array(firsts) * size), tokens]
    parts = [launch(first, slice(edges[i], edges[i + 1])) for i, first in enumerate(firsts)]
    join = parts[0][1].__array_namespace__().concatenate
    bits = join([out.array for out, _ in parts])
    return Bits(bits, parts[0][0].dtype), join([lse for _, lse in parts])


def _is_shared(pool: Bits) -> bool:
    """Most programs have one size of pool, so the first is compiled for as it is."""
    size = pool.shape[0]
    first = _first_sizes.setdefault((pool.shape[1:], pool.dtype), size)
    return first != size < _SMALL_POOL and not on_card()


def _compacted(table: np.ndarray, kv: Bits, kv_rope: Bits | None) -> tuple[np.ndarray, Bits, Any]:
    """The table and pools, with only the pages that it names."""
    used, ids = np.unique(table.clip(0, kv.shape[0] - 1), return_inverse=True)

    def gather(pool: Bits) -> Bits:
        pages = aligned_empty((_SMALL_POOL, *pool.shape[1:]), pool.array.dtype)
        np.take(np.asarray(pool.array), used, axis=0, out=pages[: len(used)], mode="clip")
        return Bits(pages, pool.dtype)

    return ids.reshape(table.shape), gather(kv), kv_rope and gather(kv_rope)


def attend_grouped(
    q: Data,
    keys: Bits,
    values: Bits,
    tables: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    scale: float,
    dtype: np.dtype,
    steps: tuple[Bits, Bits] | None = None,
) -> tuple[Data, Data]:
    """`kernels.grouped_decode`, for any number of queries. Each has its own row of `tables`.

    The output is rounded to `dtype`. The results lie where `q` does, and may be read-only.
    """
    pages = -(-int(stop.max()) // keys.shape[-2])
    width = bucket(pages, _TABLE_WIDTH)
    make_room(grouped_decode, keys.shape)
    if type(q) is not np.ndarray:
        size = bucket(len(q), _FEWEST_QUERIES, 2)
        table = np.zeros((size, width), np.int32)
        table[: len(q), :pages] = tables[:, :pages]
        query = as_operand(*resized([q], size))
        spans = [padded_indices(x, size) for x in (start, stop)]
        out, lse = grouped_decode(query, keys, values, table, *spans, np.float32(scale), steps)
        out, lse = resized([out.astype(dtype), lse], len(q))
        return out, lse

    def kernel(tiles: list[np.ndarray]) -> Any:
        query, spans, used = tiles
        table = np.zeros((len(used), width), np.int32)
        table[:, :pages], (start, stop) = used, spans.T.copy()
        share = partial(grouped_decode, Bits(query, q.dtype), keys, values, table, start)
        share = partial(share, scale=np.float32(scale), steps=steps)
        out, lse = in_shares(share, stop, rows=_SHARED_ROWS)
        return np.asarray(out).astype(dtype, copy=False), lse

    attend = partial(in_tiles, kernel, fewest=_FEWEST_QUERIES, loops=True)
    rows = [as_operand(q).array, np.array([start, stop], np.int32).T, tables[:, :pages]]
    if len(q) <= _FEWEST_QUERIES or (stop[1:] >= stop[:-1]).all():
        out, lse = attend(rows)
        return out, lse
    order = np.argsort(stop, kind="stable")  # So that equal queries are neighbours.
    out, lse = attend([each[order] for each in rows])
    return out[back := np.argsort(order)], lse[back]


@by_values
def _group(counts: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts sequences into groups of `size` queries: each group's sequence, each query's place."""
    if size == 1:
        owner = np.arange(len(counts)).repeat(counts)
        return owner, np.arange(len(owner))
    groups = -(-counts // size)
    first = (np.cumsum(groups) - groups) * size
    return np.arange(len(counts)).repeat(groups), first.repeat(counts) + ranks_within(counts)
