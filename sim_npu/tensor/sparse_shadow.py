"""The shadow of a buffer that may be far larger than what is ever written to it."""

import numpy as np

from sim_npu.tensor.shadow import Shadow, Tables

_FEW_RUNS = 32


def _runs(firsts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`counts[i]` integers from each `firsts[i]` on, end to end, and where each run begins."""
    begins = np.cumsum(counts) - counts
    return np.arange(counts.sum()) + np.repeat(firsts - begins, counts), begins


class SparseShadow(Shadow):
    """One mark for each page, and a mark for each grain only in pages that were partly written.

    `_rows` says which row of `_detail` holds a page's grains. Row 0 is a placeholder: a page that
    points there has its one mark in `_marks`.
    """

    def __init__(self, nbytes: int, mark: int, origin: str = "", *, page: int = 1 << 16) -> None:
        self._page = page
        super().__init__(nbytes, mark, origin)
        self.fill(mark)

    def fill(self, mark: int) -> None:
        self.grain, self._filled_with, self.may_hold = self._page, int(mark), int(mark)
        self._marks = np.full(-(-self._nbytes // self._page), mark, np.uint8)
        self._rows = np.zeros(len(self._marks), np.int32)
        self._detail, self._used = np.zeros((1, 1), np.uint8), 1

    def is_all(self, mark: int) -> bool:
        return self._filled_with == mark

    def tables(self) -> Tables:
        return Tables(self._page, self._marks, self._rows, self.grain, self._detail)

    def fill_range(self, start: int, stop: int, mark: int) -> None:
        stop = min(stop, self._nbytes)
        if (start, stop) == (0, self._nbytes):
            return self.fill(mark)
        if start >= stop or not (mark or self.may_hold):
            return
        self._filled_with = -1
        self.may_hold |= int(mark)
        first, last = -(-start // self._page), stop // self._page
        self._marks[first:last], self._rows[first:last] = mark, 0
        head = min(first * self._page, stop)
        for begin, end in ((start, head), (max(head, last * self._page), stop)):
            if begin < end:
                self.write_runs(np.array([begin]), end - begin, mark)

    def write(self, unit: int, at: np.ndarray, marks: int | np.ndarray) -> None:
        self.write_runs(unit * at.astype(np.int64), unit, marks)

    def read(self, unit: int, at: np.ndarray) -> np.ndarray:
        return self.read_runs(unit * at.astype(np.int64), unit)

    def write_runs(self, starts: np.ndarray, unit: int, marks: int | np.ndarray) -> None:
        marks = np.asarray(marks, np.uint8).ravel()
        if len(marks) == 1 and len(starts) <= _FEW_RUNS:
            mark = marks.item()
            starts = starts[[not self._remark(start, unit, mark) for start in starts.tolist()]]
        if not len(starts):
            return
        marks = np.broadcast_to(marks, len(starts))
        added = int(np.bitwise_or.reduce(marks))
        if not (added or self.may_hold):
            return
        self._filled_with = -1
        self.may_hold |= added
        pages, lows, highs, begins = self._cut(starts, unit)
        marks = np.repeat(marks, np.diff(begins, append=len(pages)))
        whole = highs - lows == self._page
        self._marks[pages[whole]], self._rows[pages[whole]] = marks[whole], 0
        partly = ~whole & ((self._rows[pages] != 0) | (self._marks[pages] != marks))
        if partly.any():
            self._refine(int(np.gcd.reduce(np.append(lows, highs), initial=self.grain)))
            self._open(pages[partly])
            grains, begins = self._grains(pages[partly], lows[partly], highs[partly])
            counts = np.diff(begins, append=len(grains))
            self._detail.reshape(-1)[grains] = np.repeat(marks[partly], counts)

    def _remark(self, start: int, unit: int, mark: int) -> bool:
        """Marks a run of whole grains in a page that has them already, as a decode step does."""
        page, low = divmod(start, self._page)
        row, grain = self._rows[page], self.grain
        if not row or low + unit > self._page or low % grain or unit % grain:
            return False
        self._detail[row, low // grain : (low + unit) // grain] = mark
        self.may_hold |= mark
        return True

    def read_runs(self, starts: np.ndarray, unit: int) -> np.ndarray:
        if self._filled_with >= 0 or not starts.size:
            return np.full(starts.shape, self._marks[0])
        pages, lows, highs, units = self._cut(starts.ravel(), unit)
        marks = self._marks[pages]
        if (fine := self._rows[pages] != 0).any():
            grains, begins = self._grains(pages[fine], lows[fine], highs[fine])
            marks[fine] = np.bitwise_or.reduceat(self._detail.reshape(-1)[grains], begins)
        return np.bitwise_or.reduceat(marks, units).reshape(starts.shape)

    def _cut(self, starts: np.ndarray, unit: int) -> tuple[np.ndarray, ...]:
        """Cuts runs at the edges of pages.

        Returns each piece's page, its start and stop within that, and each run's first piece.
        """
        firsts = starts // self._page
        counts = (starts + unit - 1) // self._page - firsts + 1
        pages, begins = _runs(firsts, counts)
        starts = np.repeat(starts, counts) - pages * self._page
        return pages, np.maximum(starts, 0), np.minimum(starts + unit, self._page), begins

    def _grains(
        self, pages: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The grains that these pieces touch, as `_runs` of flat indices into `_detail`."""
        firsts = starts // self.grain
        rows = self._rows[pages].astype(np.int64) * self._detail.shape[1]
        return _runs(rows + firsts, -(-stops // self.grain) - firsts)

    def _refine(self, grain: int) -> None:
        if grain != self.grain:
            self._detail = np.repeat(self._detail[: self._used], self.grain // grain, axis=1)
            self.grain = grain

    def _open(self, pages: np.ndarray) -> None:
        """Gives each of these pages a row of its own, if it has none."""
        pages = np.unique(pages[self._rows[pages] == 0])
        if self._used + len(pages) > len(self._detail):  # Grows, and drops rows that no page uses.
            live = np.flatnonzero(self._rows)
            kept, self._used = self._detail[self._rows[live]], 1 + len(live)
            self._detail = np.zeros((2 * self._used + len(pages), kept.shape[1]), np.uint8)
            self._detail[1 : self._used], self._rows[live] = kept, np.arange(1, self._used)
        rows = self._used + np.arange(len(pages))
        self._detail[rows], self._rows[pages] = self._marks[pages, None], rows
        self._used += len(pages)
