"""A shadow's marks as runs of bytes, which cost nothing where the marks do not change."""

import numpy as np

from sim_npu.tensor.shadow import Shadow, Tables

_GRAINS_AT_ONCE = 1 << 18


def counted(firsts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`counts[i]` integers from each `firsts[i]` on, end to end, after the `i` of each."""
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) + (firsts + counts - counts.cumsum())[which]


def cut(starts: np.ndarray, stops: np.ndarray, step: int) -> tuple[np.ndarray, ...]:
    """Cuts spans at multiples of `step`. Returns each piece's span, start and stop."""
    firsts = starts // step
    which, cells = counted(firsts, (stops - 1) // step - firsts + 1)
    lows = cells * step
    return which, np.maximum(lows, starts[which]), np.minimum(lows + step, stops[which])


def coalesced(runs: np.ndarray) -> np.ndarray:
    """For rows of `span, start, stop, ...`: joins neighbours that touch and are otherwise alike."""
    before, after = runs[:-1], runs[1:]
    apart = (before[:, 0] != after[:, 0]) | (before[:, 2] != after[:, 1])
    apart |= (before[:, 3:] != after[:, 3:]).any(axis=1)
    if apart.all():
        return runs
    joined = runs[np.append(True, apart)]
    joined[:, 2] = runs[np.append(apart, True), 2]
    return joined


def marked_runs(shadow: Shadow, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Rows of `span, start, stop, mark`, in order, for the bytes of these spans that have marks."""
    tables = shadow.tables()
    if tables.rows is None or tables.detail is None:
        which, lows, highs = cut(
            starts, stops, tables.span * min(_GRAINS_AT_ONCE, len(tables.marks))
        )
        runs = _of_grains(tables.marks, tables.span, which, lows, highs, np.zeros_like(lows))
    else:
        runs = _of_pages(tables, tables.rows, tables.detail, *cut(starts, stops, tables.span))
    return coalesced(runs[runs[:, 3] != 0])


def _of_pages(
    tables: Tables, rows: np.ndarray, detail: np.ndarray, *pieces: np.ndarray
) -> np.ndarray:
    pages = pieces[1] // tables.span
    fine = rows[pages] != 0
    whole = np.column_stack((*pieces, tables.marks[pages]))[~fine]
    shifts = (rows[pages[fine]] - pages[fine]) * detail.shape[1]
    which, lows, highs = (each[fine] for each in pieces)
    runs = np.concatenate(
        (whole, _of_grains(detail.ravel(), tables.grain, which, lows, highs, shifts))
    )
    return runs[np.lexsort((runs[:, 1], runs[:, 0]))]


def _of_grains(
    marks: np.ndarray,
    grain: int,
    which: np.ndarray,
    lows: np.ndarray,
    highs: np.ndarray,
    shifts: np.ndarray,
) -> np.ndarray:
    """Byte `b` of a piece has the mark at `b // grain` plus that piece's shift."""
    firsts = lows // grain
    counts, found = (highs - 1) // grain - firsts + 1, [np.zeros((0, 4), np.int64)]
    turns = np.flatnonzero(np.diff(counts.cumsum() // _GRAINS_AT_ONCE)) + 1
    for some in filter(len, np.split(np.arange(len(lows)), turns)):
        pieces, cells = counted(firsts[some] + shifts[some], counts[some])
        seen = marks[cells]
        begins = np.flatnonzero(np.append(True, (seen[1:] != seen[:-1]) | (np.diff(pieces) != 0)))
        at, ends = some[pieces[begins]], np.append(begins[1:], len(cells)) - 1
        starts = np.maximum((cells[begins] - shifts[at]) * grain, lows[at])
        stops = np.minimum((cells[ends] - shifts[at] + 1) * grain, highs[at])
        found.append(np.column_stack((which[at], starts, stops, seen[begins])))
    return np.concatenate(found)
