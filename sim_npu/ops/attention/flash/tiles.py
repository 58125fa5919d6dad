"""FlashAttentionScore a tile of queries at a time, forwards and backwards."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sim_npu.kernels.attention.tile import Operands, attend_tile, tile_gradients
from sim_npu.ops.attention.fused.layouts import from_tokens, to_tokens
from sim_npu.ops.attention.fused.lengths import visible
from sim_npu.ops.attention.fused.params import FULL, TOP_LEFT
from sim_npu.tensor.buffer import Data, bucket

_QUERIES, FEWEST_KEYS = 128, 128
OPERANDS = ("query", "key", "value")
LENGTHS = ("actualSeqQlen", "actualSeqKvlen")


def packed_lengths(totals: list[np.ndarray]) -> list[np.ndarray]:
    """Each request's queries and keys, from their running totals. Trailing zeros end the batch."""
    requests = len(np.trim_zeros(totals[0], "b"))
    return [np.diff(each[:requests].astype(np.int64), prepend=0) for each in totals]


def tile_shape(queries: int, keys: int) -> tuple[int, int]:
    """What a tile is padded to."""
    return min(bucket(queries, step=16), _QUERIES), bucket(keys, FEWEST_KEYS, 2)


class Span(NamedTuple):
    """A request's queries from `top` to `end`, and the keys from `low` to `high` that they read."""

    request: Any
    row: Any
    """The row of the request's first query."""
    key: Any
    """The row of its first key."""
    top: Any
    end: Any
    low: Any
    high: Any
    start: Data
    stop: Data
    """Each query sees the keys from its `start` to its `stop`, unless the mask hides them."""


class Tile(NamedTuple):
    queries: slice
    keys: slice
    hidden: np.ndarray
    """`[1 or heads, queries, keys]`."""


@dataclass(frozen=True)
class Problem:
    """`p` is the operator, `sizes` its axes and `arrays` its inputs by slot."""

    p: Any
    sizes: Mapping[str, Any]
    arrays: Mapping[str, Data]

    @cached_property
    def lengths(self) -> list[np.ndarray]:
        """Each request's queries, and its keys."""
        if self.p.input_layout != "TND":
            return [np.full(self.sizes["batch"], self.sizes[axis]) for axis in ("rows", "keys")]
        return packed_lengths([self.arrays[slot] for slot in LENGTHS])

    @property
    def may_hide_rows(self) -> bool:
        """Whether a row that sees no key is undefined, as it is under the caller's own mask."""
        own = "attenMask" in self.arrays and self.p.sparse_mode < TOP_LEFT
        return own and "sink" not in self.arrays

    def laid_out(self, tokens: Data) -> Data:
        return from_tokens(tokens, self.p.input_layout, self.sizes["batch"])

    @cached_property
    def _operands(self) -> list[Data]:
        heads = self.p.head_num, self.sizes["kv_heads"], self.sizes["kv_heads"]
        pairs = zip(OPERANDS, heads, strict=True)
        return [to_tokens(self.arrays[slot], self.p.input_layout, n) for slot, n in pairs]

    @cached_property
    def _mode(self) -> int:
        is_decode = not self.p.sparse_mode and self.lengths[0].max(initial=0) == 1
        return FULL if "attenMask" not in self.arrays or is_decode else self.p.sparse_mode

    @cached_property
    def own_mask(self) -> Data | None:
        """`[1 or requests, 1 or heads, queries, keys]`, if the mask is read."""
        if (mask := self.arrays.get("attenMask")) is None or self._mode >= TOP_LEFT:
            return None
        return mask[None, None] if mask.ndim == 2 else mask

    def spans(self) -> Iterator[Span]:
        p, (queries, keys) = self.p, self.lengths
        starts = ((each.cumsum() - each).tolist() for each in (queries, keys))
        for b, (own, seen, row, key) in enumerate(zip(queries, keys, *starts, strict=True)):
            for top in range(0, own, _QUERIES):
                i = np.arange(top, end := min(top + _QUERIES, own))
                start, stop = visible(self._mode, p.pre_tockens, p.next_tockens, i, own, seen)
                low, high = start.min(where=stop > 0, initial=stop.max()), stop.max()
                yield Span(b, row, key, top, end, low, high, start, stop)

    def _tile(self, span: Span) -> Tile:
        b, row, key, top, end, low, high, start, stop = span
        j = np.arange(low, high)
        hidden = ((j < start[:, None]) | (j >= stop[:, None]))[None]
        if (mask := self.own_mask) is not None:
            hidden = hidden | (mask[b % len(mask), :, top:end, low:high] != 0)
        return Tile(slice(row + top, row + end), slice(key + low, key + high), hidden)

    def first_hidden_row(self) -> tuple[int, int] | None:
        """The request and the place in it of the first query that sees no key in some head."""
        for span in self.spans():
            if (rows := np.flatnonzero(self._tile(span).hidden.all(axis=2).any(axis=0))).size:
                return span.request, span.top + rows[0]
        return None

    def _padded(self, tile: Tile) -> tuple[Operands, np.ndarray, np.float32]:
        (q, k, v), (heads, count, seen) = self._operands, tile.hidden.shape
        rows, keys = tile_shape(count, seen)
        hidden = np.ones((heads, rows, keys), bool)
        hidden[:, :count, :seen] = tile.hidden
        padded = _pad(q[tile.queries], rows), _pad(k[tile.keys], keys), _pad(v[tile.keys], keys)
        if self.may_hide_rows:  # Padding may hold an earlier layer's undefined rows.
            for part, axes in zip(padded, ((0, 2), (0, 1), (0, 1)), strict=True):
                part[hidden.all(axis=axes)] = 0
        return (*padded, self.arrays.get("sink")), hidden, np.float32(self.p.scale)

    def attend(self) -> list[Data]:
        """For the rows that requests own: the output, the largest score and the sum of weights."""
        shape = self.lengths[0].sum(), self.p.head_num
        rests = (self.sizes["value_width"],), (), ()
        results = [np.empty((*shape, *rest), np.float32) for rest in rests]
        for tile in map(self._tile, self.spans()):
            for whole, part in zip(results, attend_tile(*self._padded(tile)), strict=True):
                whole[tile.queries] = np.asarray(part)[: tile.hidden.shape[1]]
        return results

    def gradients(self, grad: np.ndarray) -> dict[str, np.ndarray]:
        grad = to_tokens(grad, self.p.input_layout, self.p.head_num)
        totals = [np.zeros(x.shape, np.float32) for x in self._operands]
        sinks = np.zeros(self.p.head_num, np.float32)
        for tile in map(self._tile, self.spans()):
            operands, hidden, scale = self._padded(tile)
            own = _pad(grad[tile.queries], hidden.shape[1])
            own[hidden.all(axis=(0, 2))] = 0
            *parts, sink = tile_gradients(operands, hidden, scale, own)
            sinks += 0 if sink is None else np.asarray(sink)
            places = tile.queries, tile.keys, tile.keys
            for total, rows, part in zip(totals, places, parts, strict=True):
                total[rows] += np.asarray(part)[: rows.stop - rows.start]
        return dict(zip(OPERANDS, map(self.laid_out, totals), strict=True), sink=sinks)


def _pad(rows: np.ndarray, size: int) -> np.ndarray:
    padded = np.zeros((size, *rows.shape[1:]), np.float32)
    padded[: len(rows)] = rows
    return padded
