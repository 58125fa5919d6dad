"""The marks of the bytes that copies by address have brought to the host.

Nothing tells when the host rewrites them. So marked bytes are kept in pieces, each with a digest,
and a piece keeps its mark for as long as it has that digest. Bytes without marks cost nothing.

Marks travel as `Runs`: rows of a copy's place in its batch, a start and a stop within that copy,
the mark, and the number of its origin.
"""

from typing import TypeAlias

import numpy as np

from sim_npu.tensor.footprint import merged
from sim_npu.tensor.marked import coalesced, counted, cut
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.tensors.raw import access

Runs: TypeAlias = np.ndarray
NO_RUNS = np.zeros((0, 5), np.int64)
_PIECES, _SMALLEST, _LARGEST = 4096, 64, 16 << 20
"""A batch's marked bytes are cut into about so many pieces, within these sizes."""


class HostMarks(backend.State):
    def __init__(self) -> None:
        self._pieces = NO_RUNS
        """In order, and apart: the digest, the first address and the end, the mark, the origin."""
        self._room = _PIECES
        self.origins: list[str] = [""]
        self._numbers: dict[tuple[type, str], int] = {(str, ""): 0}

    def number(self, origin: str) -> int:
        if (key := (type(origin), origin)) not in self._numbers:
            self._numbers[key] = len(self.origins)
            self.origins.append(origin)
        return self._numbers[key]

    def read(self, starts: np.ndarray, stops: np.ndarray) -> Runs:
        which, at = self._meeting(starts, stops)
        runs = self._pieces[at]
        distinct, back = np.unique(at, return_inverse=True)
        whole = ((runs[:, 1] >= starts[which]) & (runs[:, 2] <= stops[which])).all()
        intact = _intact(self._pieces[distinct], are_reachable=bool(whole))
        if not intact.all():
            self._pieces = np.delete(self._pieces, distinct[~intact], axis=0)
        runs[:, 0] = which
        runs[:, 1:3] = np.clip(runs[:, 1:3], starts[which, None], stops[which, None])
        runs[:, 1:3] -= starts[which, None]
        return coalesced(runs[intact[back]])

    def forget(self, starts: np.ndarray, stops: np.ndarray) -> None:
        """Comes before these bytes change, so that the rest of a piece can keep its mark."""
        if not len(self._pieces):
            return
        starts, stops = merged((starts, stops))
        which, at = self._meeting(starts, stops)
        met = self._pieces[at]
        inside = (met[:, 1] >= starts[which]) & (met[:, 2] <= stops[which])
        partly = self._pieces[np.unique(at[~inside])]
        partly = partly[_intact(partly, are_reachable=False)]
        if len(at):
            self._pieces = np.delete(self._pieces, at, axis=0)
        lows, highs = np.append(0, stops), np.append(starts, np.iinfo(np.int64).max)
        firsts = highs.searchsorted(partly[:, 1], "right")
        which, gaps = counted(firsts, lows.searchsorted(partly[:, 2]) - firsts)
        rest = partly[which]
        rest[:, 1:3] = np.clip(rest[:, 1:3], lows[gaps, None], highs[gaps, None])
        self._add(rest)

    def write(self, starts: np.ndarray, runs: Runs, unsent: np.ndarray) -> None:
        """Comes after `forget` and the bytes.

        The runs that are `unsent` are poison that was not copied. Each piece of them gets a little
        of it, so that it does not pass for the zeros that the host may write there.
        """
        if not len(runs):
            return
        share = int((runs[:, 2] - runs[:, 1]).sum()) // _PIECES
        step = min(max(1 << share.bit_length(), _SMALLEST), _LARGEST)
        which, lows, highs = cut(*(runs[:, 1:3] + starts[runs[:, :1]]).T, step)
        stamped = unsent[which]
        access.poison(lows[stamped], np.minimum(highs, lows + _SMALLEST)[stamped])
        self._add(np.column_stack((which, lows, highs, runs[which, 3:]))[np.argsort(lows)])
        if len(self._pieces) > self._room:  # Some may lie in memory that has been unmapped.
            self._pieces = self._pieces[access.reachable(*self._pieces[:, 1:3].T)]
            self._room = 2 * len(self._pieces) + _PIECES

    def _add(self, pieces: np.ndarray) -> None:
        if len(pieces):
            pieces[:, 0] = access.digests(pieces[:, 1], pieces[:, 2])
            at = self._pieces[:, 1].searchsorted(pieces[:, 1])
            self._pieces = np.insert(self._pieces, at, pieces, axis=0)

    def _meeting(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each pair of a span and a piece that share a byte."""
        firsts = self._pieces[:, 2].searchsorted(starts, "right")
        return counted(firsts, self._pieces[:, 1].searchsorted(stops) - firsts)


def _intact(pieces: np.ndarray, *, are_reachable: bool) -> np.ndarray:
    found = np.ones(len(pieces), bool)
    if len(pieces) and not are_reachable:
        found = access.reachable(pieces[:, 1], pieces[:, 2])
    found[found] = access.digests(*pieces[found, 1:3].T) == pieces[found, 0]
    return found
