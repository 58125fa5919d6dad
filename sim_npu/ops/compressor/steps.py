"""Which tokens the requests bring to one call, and which entries those finish."""

from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from sim_npu.errors import Check
from sim_npu.ops.cache.tables import runs
from sim_npu.ops.define.samples import lengths_array

BAD_LENGTH = Check(
    "compressor.length",
    "error",
    "A length or a start is negative, the totals fall or lack their 0, or rows run out.",
    "Pass running totals from 0, and how many tokens each request had before this call.",
)


class Runs(NamedTuple):
    """Consecutive numbers for each request, listed request by request."""

    owner: np.ndarray
    number: np.ndarray

    @classmethod
    def between(cls, starts: np.ndarray, stops: np.ndarray) -> "Runs":
        owner, place = runs(stops - starts)
        return cls(owner, starts[owner] + place)


@dataclass(frozen=True)
class Step:
    """Request b brings `counts[b]` tokens, from position `starts[b]`.

    Entry g stands for the `ratio` tokens from `g * ratio`, and pools `reach` earlier ones too.
    """

    starts: np.ndarray
    counts: np.ndarray
    ratio: int
    reach: int = 0

    @property
    def ends(self) -> np.ndarray:
        return self.starts + self.counts

    @cached_property
    def tokens(self) -> Runs:
        return Runs.between(self.starts, self.ends)

    @cached_property
    def entries(self) -> Runs:
        return Runs.between(self.starts // self.ratio, self.ends // self.ratio)

    @cached_property
    def oldest(self) -> np.ndarray:
        """The first position that each request needs. One that finishes no entry reads nothing."""
        first = self.starts // self.ratio * self.ratio
        return np.where(self.ends >= first + self.ratio, (first - self.reach).clip(0), self.starts)

    @cached_property
    def history(self) -> Runs:
        """The earlier tokens that are read."""
        return Runs.between(self.oldest, self.starts)

    def windows(self) -> np.ndarray:
        """The tokens of each entry, counted through `history` and then `tokens`.

        Where it would reach before the first position, it has the number after the last.
        """
        b, entry = (each[:, None] for each in self.entries)
        positions = entry * self.ratio + np.arange(-self.reach, self.ratio)
        read, since = self.starts - self.oldest, positions - self.starts[b]
        brought = read.sum() + self.counts.cumsum() - self.counts
        index = since + np.where(since < 0, read.cumsum()[b], brought[b])
        return np.where(positions < 0, read.sum() + self.counts.sum(), index)


def sample_step(size: SimpleNamespace, ratio: int) -> Step:
    """Each request has `lengths` tokens, of which the last `q_lengths` are new."""
    ends = lengths_array(size.lengths, "lengths")
    counts = np.minimum(lengths_array(size.q_lengths, "q_lengths", len(ends)), ends)
    if not counts.any():
        raise ValueError("lengths and q_lengths must leave at least one new token.")
    return Step(ends - counts, counts, ratio)


def most_entries(tokens: int, requests: int, ratio: int) -> int:
    """How many entries so many packed tokens may finish, as the host reckons it."""
    return min(tokens, tokens // ratio + requests)
