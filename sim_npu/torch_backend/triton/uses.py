"""From the ledger's rows to marks and footprints, in bounded memory however many rows there are.

A row is a run of bytes that were used alike: its region, start, stop and flags.
"""

import collections
import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from sim_npu.tensor.footprint import Footprint, Spans, joined, merged
from sim_npu.tensor.shadow import Mark
from sim_npu.torch_backend.triton.compiler.shared import PAGE, POISON, READ, UPDATED, WRITTEN, Entry
from sim_npu.torch_backend.triton.regions import Region

LOADS, STORES = READ | UPDATED, WRITTEN | UPDATED
FEW_ROWS = 1024
"""So many are quicker to keep, for all of a launch's footprints, than to sort out."""
_MOST_RUNS = 1 << 20
"""In a footprint with more, gaps of up to a page count as used. Marks are exact all the same."""

Footprints = Callable[[int, int], Footprint]
"""Given a region's number, and `LOADS` or `STORES`."""


def _spans(rows: np.ndarray, region: int, flags: int) -> Spans:
    """Of a region's runs that have any of the `flags`."""
    chosen = (rows[:, 0] == region) & (rows[:, 3] & flags != 0)
    return rows[:, 1][chosen], rows[:, 2][chosen]


def _runs(rows: np.ndarray, region: int, flags: int) -> tuple[np.ndarray, np.ndarray]:
    starts, stops = _spans(rows, region, flags)
    return starts, stops - starts


def mark(rows: np.ndarray, number: int, region: Region, entry: Entry) -> None:
    """Notes in a region's shadow what these rows say was stored there."""
    if region.buffer:
        if (shadow := region.buffer.shadow).may_hold:
            shadow.write_spans(*merged(_spans(rows, number, STORES)), Mark.WRITTEN)
        if entry.uses & POISON:
            shadow.write_spans(*merged(_spans(rows, number, POISON)), Mark.POISON)


def shared(rows: np.ndarray) -> Footprints:
    """For `FEW_ROWS`, which are looked at only if a footprint is."""
    return lambda *which: Footprint(functools.partial(_runs, rows, *which), len(rows))


class _Gathered:
    """The runs of one footprint."""

    def __init__(self) -> None:
        self._parts: list[Spans] = []
        self._count = 0

    def add(self, spans: Spans) -> None:
        self._parts.append(spans := merged(spans))
        self._count += len(spans[0])
        if self._count > _MOST_RUNS:
            self._parts[-1] = _coarse(*spans)

    def footprint(self) -> Footprint:
        spans = merged(*self._parts)
        return Footprint.of(*(_coarse(*spans) if self._count > _MOST_RUNS else spans))


def _coarse(starts: np.ndarray, stops: np.ndarray) -> Spans:
    return joined(starts, stops, starts[1:] - stops[:-1] > PAGE)


def gathered(
    batches: Iterable[np.ndarray], regions: Sequence[Region], entries: ctypes.Array[Entry]
) -> Footprints:
    """Marks each batch as it comes, and keeps for each footprint only its own runs."""
    found: dict[tuple[int, int], _Gathered] = collections.defaultdict(_Gathered)
    for rows in batches:
        for number in np.flatnonzero(np.bincount(rows[:, 0])).tolist():
            if entries[number].uses & STORES:
                mark(rows, number, regions[number], entries[number])
            for flags in (LOADS, STORES):
                if entries[number].uses & flags:
                    found[number, flags].add(_spans(rows, number, flags))
    return lambda *which: found.pop(which).footprint()
