"""Which rows each request owns, by lengths that are on the device and that nothing checks there."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.ops.define.poison import check_indices

MAX = 2**63 - 1


@dataclass(frozen=True)
class Spans:
    """The inputs that share out an axis of `rows` among `batch` requests. Either may be absent.

    With `totals` the requests are packed, and otherwise each has an axis of its own. With `counts`
    a request uses only so many of its rows.
    """

    batch: int
    rows: int = MAX
    totals: str = ""
    counts: str = ""
    from_zero: bool = False
    """Whether the totals begin with a 0."""

    def _totals(self, call: Call) -> np.ndarray:
        return call.array(self.totals)[: self.batch + self.from_zero].astype(np.int64)

    def _room(self, call: Call) -> np.ndarray:
        if self.totals in call:
            return np.diff(self._totals(call), prepend=0)[int(self.from_zero) :]
        return np.full(self.batch, self.rows)

    def used(self, call: Call) -> np.ndarray:
        """How many rows each request uses."""
        return call.array(self.counts).astype(np.int64) if self.counts in call else self._room(call)

    def firsts(self, call: Call) -> np.ndarray:
        """Each request's first row, counted through all axes."""
        room = self._room(call)
        return room.cumsum() - room

    def check(self, call: Call, check: Check, active: np.ndarray | bool = True) -> Iterator[Hazard]:
        """Nothing reads the count of a request that is not `active`."""
        if self.totals in call:
            totals = self._totals(call)
            low = np.concatenate([[0], totals[:-1]])
            high = np.where(self.from_zero & (np.arange(len(totals)) == 0), 0, self.rows)
            yield from check_between(call, check, self.totals, low, high)
        yield from check_between(call, check, self.counts, 0, self._room(call), active)


def running_totals(counts: np.ndarray) -> np.ndarray:
    """With a leading 0."""
    return np.pad(counts.cumsum(dtype=np.int32), (1, 0))


def check_between(
    call: Call,
    check: Check,
    slot: str,
    low: np.ndarray | int,
    high: np.ndarray | int = MAX,
    active: np.ndarray | bool = True,
) -> Iterator[Hazard]:
    """Finds a value that is uninitialised or outside its bounds, if the input is there.

    Where `low` is an array, only so many leading values are looked at.
    """
    if slot not in call:
        return
    values = call.array(slot)[: np.size(low) if np.ndim(low) else None]
    yield from check_indices(call, slot, np.arange(call[slot].numel) < len(values))
    if (wrong := np.flatnonzero(((values < low) | (values > high)) & active)).size:
        least, most = (np.broadcast_to(each, values.shape)[wrong[0]] for each in (low, high))
        wanted = f"{least} or more" if most == MAX else f"{least} to {most}" if most else "0"
        problem = f"position {wrong[0]} is {values[wrong[0]]}, expected {wanted}"
        yield check.found(call, f"{call.label(slot)}: {problem}")
