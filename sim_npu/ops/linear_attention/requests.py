"""Which of a batch's tokens belong to which request. The device takes that on trust."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.ops.define.poison import check_indices, more
from sim_npu.tensor.buffer import bucket

BAD_LENGTHS = Check(
    "linear-attention.lengths",
    "error",
    "Lengths or offsets give a request a negative length, or tokens that the batch does not have.",
    "The device then stops in silence or reads other memory. Give padding requests no tokens.",
)
BAD_COUNT = Check(
    "linear-attention.accepted-tokens",
    "error",
    "A count of accepted tokens selects no state of its request.",
    "Pass how many tokens stood at the request's previous step, which is at least 1.",
)
_FEWEST_TOKENS, _MOST_TOKENS = 64, 1024


class Requests(NamedTuple):
    """Request b has the tokens from `offsets[b]` up to `offsets[b + 1]`. Others are padding."""

    offsets: np.ndarray

    @classmethod
    def at(cls, offsets: np.ndarray) -> Self:
        return cls(offsets.astype(np.int64))

    @classmethod
    def after(cls, lengths: np.ndarray) -> Self:
        """The first of `lengths` counts tokens to skip, and each other one those of a request."""
        return cls(np.cumsum(lengths, dtype=np.int64))

    @classmethod
    def even(cls, count: int, length: int) -> Self:
        return cls(np.arange(count + 1) * length)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def check(self, call: Call, slot: str, tokens: int, *, skips: bool = True) -> Iterator[Hazard]:
        """They come from input `slot`. If it `skips`, the first request may start after token 0."""
        yield from check_indices(call, slot)
        starts, stops = self.offsets[:-1], self.offsets[1:]
        if (wrong := np.flatnonzero((starts < 0) | (stops < starts) | (stops > tokens))).size:
            b = wrong[0]
            problem = (
                f"request {b} runs from token {starts[b]} to {stops[b]}, but the batch runs from 0 "
                f"to {tokens}{more(wrong.size, 'request')}"
            )
            yield BAD_LENGTHS.found(call, f"{call.label(slot)}: {problem}")
        elif self.offsets[0] and not skips:
            problem = f"expected the first offset to be 0, got {self.offsets[0]}"
            yield BAD_LENGTHS.found(call, f"{call.label(slot)}: {problem}")


def check_entries(call: Call, slot: str, used: np.ndarray) -> Iterator[Hazard]:
    """Finds poison at these flat indices of an optional input. The other entries are padding."""
    if slot in call:
        mask = np.zeros(call[slot].numel, bool)
        mask[used] = True
        yield from check_indices(call, slot, mask)


def check_counts(
    call: Call, slot: str, served: np.ndarray, most: np.ndarray | int
) -> Iterator[Hazard]:
    """Each `served` request's count in optional input `slot` must lie from 1 to its `most`."""
    if slot not in call:
        return
    yield from check_entries(call, slot, served)
    counts, most = call.array(slot)[served], np.broadcast_to(most, served.shape)
    if (wrong := np.flatnonzero((counts < 1) | (counts > most))).size:
        at = wrong[0]
        problem = f"expected 1 to {most[at]} for request {served[at]}, got {counts[at]}"
        yield BAD_COUNT.found(call, f"{call.label(slot)}: {problem}{more(wrong.size, 'request')}")


def tiles(start: int, stop: int) -> Iterator[tuple[slice, int]]:
    """Runs of these tokens, each with the size to pad it to, so that few programs are compiled."""
    for first in range(start, stop, _MOST_TOKENS):
        count = min(stop - first, _MOST_TOKENS)
        yield slice(first, first + count), bucket(count, _FEWEST_TOKENS)
