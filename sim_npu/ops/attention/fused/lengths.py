"""The length lists: their rules, and the keys that each query row sees."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from sim_npu.gate import Call, Rule, Stage, by_shapes
from sim_npu.gate.signature import Problem
from sim_npu.ops.attention.fused.params import (
    CAUSAL,
    FULL,
    KV_LENGTHS,
    Q_LENGTHS,
    TOP_LEFT,
    FusedParams,
    rule,
)
from sim_npu.ops.cache.tables import ranks_within

MAX_REQUESTS = 4096
_FAR = 1 << 40
"""Further than any window reaches, and safe to add to."""

_MEASURES = {Q_LENGTHS: "query", KV_LENGTHS: "key"}
_host_rule = partial(rule, stage=Stage.HOST)


@dataclass(frozen=True)
class Plan:
    """Query rows are numbered request by request, padding included."""

    rows: np.ndarray
    """`[B]`: how many rows each request has."""
    first_key: np.ndarray
    """`[B]`: the row of each request's key 0, if keys are not paged."""
    start: np.ndarray
    stop: np.ndarray
    """`[rows]`: which of its request's keys a row sees, but for the mask. Both are 0 for none."""

    @cached_property
    def owner(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.rows)), self.rows)

    @cached_property
    def reach(self) -> tuple[np.ndarray, np.ndarray]:
        """`[B]` each: from and up to which key a request reads."""
        low, high, live = np.full(len(self.rows), _FAR), np.zeros_like(self.rows), self.stop > 0
        np.minimum.at(low, self.owner[live], self.start[live])
        np.maximum.at(high, self.owner, self.stop)
        return np.minimum(low, high), high


def plan(p: FusedParams, call: Call) -> Plan:
    queries, keys = _lengths(p, call, Q_LENGTHS), _lengths(p, call, KV_LENGTHS)
    if p.layout.packed:
        rows, first_key = queries, np.cumsum(keys) - keys
    else:
        rows = np.full(len(keys), p.extents(call, "query").rows)
        first_key = np.arange(len(keys)) * p.extents(call, "key").rows
    i, own, seen = ranks_within(rows), queries.repeat(rows), keys.repeat(rows)
    mode = p.sparse_mode or (FULL if "attenMask" not in call or rows.max() == 1 else 0)
    return Plan(rows, first_key, *visible(mode, p.pre_tokens, p.next_tokens, i, own, seen))


def visible(
    mode: int, back: int, ahead: int, i: np.ndarray, own: Any, seen: Any
) -> tuple[np.ndarray, np.ndarray]:
    """From and up to which of `seen` keys a sparse mode lets query `i` of `own` see."""
    window = {FULL: (_FAR, _FAR), TOP_LEFT: (_FAR, 0), CAUSAL: (_FAR, 0)}.get(mode, (back, ahead))
    back, ahead = (max(-_FAR, min(each, _FAR)) for each in window)
    diagonal = i + seen - own if mode >= CAUSAL else i
    start, stop = np.maximum(diagonal - back, 0), np.minimum(diagonal + ahead + 1, seen)
    live = (i < own) & (start < stop)
    return start * live, stop * live


@by_shapes
def _batch(p: FusedParams, call: Call) -> int:
    return call[Q_LENGTHS].numel if p.layout.packed else call.dim("query", 0)


def _axis(p: FusedParams, call: Call, slot: str) -> int | None:
    """The rows of the tensor that these lengths measure; `None` for a paged cache."""
    paged = slot == KV_LENGTHS and "blockTable" in call
    return None if paged else p.extents(call, _MEASURES[slot]).rows


def _counts(p: FusedParams, call: Call, slot: str) -> bool:
    """Whether the list is there and is read."""
    ignored = slot == Q_LENGTHS and not p.layout.packed and _axis(p, call, slot) == 1
    return slot in call and not ignored


def _lengths(p: FusedParams, call: Call, slot: str) -> np.ndarray:
    """Each request's own length."""
    batch, axis = _batch(p, call), _axis(p, call, slot)
    if not _counts(p, call, slot):
        return np.full(batch, axis)
    values = call.host(slot).astype(np.int64)
    if p.layout.packed and axis is not None:
        values[1:] -= values[:-1].copy()
    return values[:batch] if len(values) >= batch else np.resize(values, batch)


def rules(p: FusedParams) -> Iterator[Rule]:
    def unmeasured(call: Call) -> Problem:
        return "blockTable" in call and KV_LENGTHS not in call and "none"

    text, fix = "key lengths beside a block table", "Pass each request's number of cached tokens."
    yield rule("paged-lengths", KV_LENGTHS, text, unmeasured, fix)

    def on_device(call: Call) -> Problem:
        slots = (s for s in _MEASURES if s in call and call.tensors[s].host is None)
        return next((f"none for {call.label(slot)}" for slot in slots), None)

    yield _host_rule("host-lengths", None, "host data", on_device, "Pass host_tensor(values).")
    yield from (_packed_rules if p.layout.packed else _batched_rules)(p)

    def bad_rows(call: Call) -> Problem:
        rows, batch = call.dim("blockTable", 0), _batch(p, call)
        return "blockTable" in call and rows != batch and f"{rows} rows for {batch} requests"

    text, fix = "a row for each request", "Pad or slice the table as you do the lengths."
    yield rule("table-rows", "blockTable", text, bad_rows, fix)

    def narrow(call: Call) -> Problem:
        keys, width = _lengths(p, call, KV_LENGTHS), call.dim("blockTable", 1)
        if "blockTable" not in call or keys.max() <= width * p.block_size:
            return None
        return (
            f"{width}, but request {keys.argmax()} has length {keys.max()} and needs "
            f"{-(-keys.max() // p.block_size)} pages of {p.block_size}"
        )

    fix = "Widen the block table, or correct the length: paged key lengths are never cumulative."
    yield _host_rule("table-width", "blockTable", "a column for each page in use", narrow, fix)

    def small_mask(call: Call) -> Problem:
        if "attenMask" not in call:
            return None
        shape, batch = p.mask_shape(call), _batch(p, call)
        rows = p.extents(call, "query").rows
        rows = _lengths(p, call, Q_LENGTHS).max() if p.layout.packed else rows
        keys = _lengths(p, call, KV_LENGTHS).max()
        wrong = shape[0] not in (1, batch) or shape[-2] < rows or shape[-1] < keys
        got = list(call["attenMask"].shape)
        return bool(wrong) and f"{got} for {batch} requests, {rows} queries and {keys} keys"

    if not p.compressed:
        text, fix = "[B or 1, at least Sq, at least the longest key length]", "Pad the mask."
        yield _host_rule("mask-size", "attenMask", text, small_mask, fix)


def _out_of_range(p: FusedParams, slot: str, call: Call) -> Problem:
    lengths, axis = _lengths(p, call, slot), _axis(p, call, slot)
    wrong = np.flatnonzero((lengths < 0) | (lengths > (axis or _FAR)))
    if not wrong.size:
        return None
    b = wrong[0]
    return f"a length of {lengths[b]} for request {b}" + (f" in {axis} rows" if axis else "")


def _packed_rules(p: FusedParams) -> Iterator[Rule]:
    def miscount(call: Call) -> Problem:
        queries, keys = (call[slot].numel for slot in _MEASURES)
        wrong = queries > keys or not 0 < queries <= MAX_REQUESTS
        return wrong and f"{queries} query lengths and {keys} key lengths"

    text = f"1 to {MAX_REQUESTS} query lengths, and at least as many key lengths"
    fix = "Give every request both; one that only pads the batch has key length 0."
    yield rule("length-counts", None, text, miscount, fix)

    def misses_end(slot: str, call: Call) -> Problem:
        end, axis = call.host(slot)[_batch(p, call) - 1], _axis(p, call, slot)
        return axis not in (None, end) and f"a last entry of {end} for {axis} rows"

    def falls(slot: str, call: Call) -> Problem:
        wrong = np.flatnonzero(_lengths(p, call, slot) < 0)
        return bool(wrong.size) and f"{call.host(slot)[wrong[0]]} at position {wrong[0]}"

    for slot, name in _MEASURES.items():
        paged = " (paged: each request's own length)" * (name == "key")
        text = f"running totals that never fall below 0 or the one before{paged}"
        fix = "Pass the cumulative sum of the lengths."
        yield _host_rule(f"{name}-lengths", slot, text, partial(falls, slot), fix)
        text = f"cumulative lengths that end at the {name}'s number of rows{paged}"
        fix = (
            "Pass running totals, and cover padded rows too: append a request that ends at the "
            "last row, with no keys, or slice the padding off."
            if name == "query"
            else "Pass running totals, and slice off the rows of key and value that they leave."
        )
        yield _host_rule(f"{name}-total", slot, text, partial(misses_end, slot), fix)


def _batched_rules(p: FusedParams) -> Iterator[Rule]:
    def miscount(slot: str, call: Call) -> Problem:
        count, batch = call[slot].numel, _batch(p, call)
        return _counts(p, call, slot) and 1 < count < batch and f"{count} for {batch} requests"

    for slot, name in _MEASURES.items():
        text, fix = "one length, or at least B", "Give a request that pads the batch the length 0."
        got = partial(miscount, slot)
        yield rule(f"{name}-length-count", slot, text, got, fix)
        text = "lengths from 0 to the rows that there are"
        fix = "Pass each request's own length; only the T layouts take running totals."
        yield _host_rule(f"{name}-length-range", slot, text, partial(_out_of_range, p, slot), fix)
