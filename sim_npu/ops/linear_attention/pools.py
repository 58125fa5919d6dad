"""A pool of recurrent states, which is read and written slot by slot where it lies."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.ops.define.poison import more, uninitialised
from sim_npu.ops.define.protocol import Cost, Rows, Taint
from sim_npu.tensor.buffer import Data
from sim_npu.tensor.shadow import Mark

UNWRITTEN_STATE = Check(
    "state.unwritten",
    "error",
    "A recurrent state or a convolution's history is read before it is written, or was computed "
    "from uninitialised memory.",
    "Start a new request from zeros, and go on only from what its own earlier steps wrote.",
)
STRAY_SLOT = Check(
    "state.slot-range",
    "error",
    "A request that has tokens has a slot outside the pool of states.",
    "Give every request a slot of the pool, and padding requests no tokens.",
)
SHARED_SLOT = Check(
    "state.shared-slot",
    "error",
    "Two requests of one launch use the same slot of a pool of states, and race for it.",
    "Give each request slots of its own, and padding requests no tokens.",
)


class Pool(NamedTuple):
    """Input `name` is `[slots, parts, ...]`. A part is one head's matrix, or one row of history.

    Methods take parts as flat indices `[requests or tokens, some]`, which `parts` gives.
    """

    call: Call
    name: str
    null: int | None = None
    """A slot on which an engine runs padding. Requests may share it, whatever it holds."""

    @property
    def capacity(self) -> int:
        return self.call.dim(self.name, 0)

    @property
    def depth(self) -> int:
        """The parts in a slot."""
        return self.call.dim(self.name, 1)

    @property
    def _part_bytes(self) -> int:
        return self.call[self.name].nbytes // (self.capacity * self.depth)

    def holds(self, slots: np.ndarray) -> np.ndarray:
        return (slots >= 0) & (slots < self.capacity)

    def _is_null(self, parts: np.ndarray) -> np.ndarray:
        return parts[:, 0] // self.depth == self.null

    def parts(self, slots: np.ndarray, within: np.ndarray | None = None) -> np.ndarray:
        """All the parts of these slots, or those `within` each."""
        within = np.arange(self.depth) if within is None else within
        return slots.astype(np.int64)[:, None] * self.depth + within

    def read(self, parts: np.ndarray) -> Data:
        desc = self.call[self.name]
        buffer, shape = self.call.buffer(self.name), desc.shape[2:]
        rows = buffer.data_rows(parts.ravel(), math.prod(shape), desc.dtype.numpy)
        return rows.reshape(*parts.shape, *shape)

    def write(self, parts: np.ndarray, data: Data, poison: Taint) -> Rows:
        """`data` and `poison` have a row for each row of `parts`.

        Poison is not stored in the null slot. An engine starts by running unwritten tokens there,
        and the padding of every layer, attention's too, goes on reading that page.
        """
        lost = poison.rows
        if (dropped := lost & self._is_null(parts)).any():
            parts, data, lost = parts[~dropped], data[~dropped], lost[~dropped]
        rows = data.reshape(parts.size, math.prod(self.call[self.name].shape[2:]))
        return Rows(
            parts.ravel(), rows, Taint(lost.repeat(parts.shape[1]), poison.origin), Mark.WRITTEN
        )

    def taint(self, parts: np.ndarray) -> Taint | None:
        """Which of these parts hold poison."""
        self.call.followed.add(self.name)
        shadow = self.call.buffer(self.name).shadow
        if not (shadow.may_hold & Mark.POISON and parts.size):
            return None
        poisoned = shadow.read(self._part_bytes, parts) & Mark.POISON != 0
        return Taint(poisoned, shadow.origin) if poisoned.any() else None

    def _label(self, source: str) -> str:
        return self.call.label(source if source in self.call else self.name)

    def check_range(self, source: str, owners: np.ndarray, slots: np.ndarray) -> Iterator[Hazard]:
        """Request `owners[i]` uses `slots[i]`, as input `source` says unless that is absent."""
        if (stray := np.flatnonzero(~self.holds(slots))).size:
            problem = (
                f"request {owners[stray[0]]} has slot {slots[stray[0]]}, but the pool has slots 0 "
                f"to {self.capacity - 1}{more(len(set(owners[stray])), 'request')}"
            )
            yield STRAY_SLOT.found(self.call, f"{self._label(source)}: {problem}")

    def check_owners(self, source: str, owners: np.ndarray, slots: np.ndarray) -> Iterator[Hazard]:
        """With the same arguments, finds a slot that has two."""
        order = np.lexsort((owners, slots))
        owners, slots = owners[order], slots[order]
        shared = (np.diff(slots) == 0) & (np.diff(owners) != 0) & (slots[1:] != self.null)
        if shared.any():
            at = shared.argmax()
            problem = f"requests {owners[at]} and {owners[at + 1]} both have slot {slots[at]}"
            problem += more(int(shared.sum()), "request")
            yield SHARED_SLOT.found(self.call, f"{self._label(source)}: {problem}")

    def check_reads(self, owners: np.ndarray, parts: np.ndarray, noun: str) -> Iterator[Hazard]:
        """Request `owners[i]` starts from `parts[i]`, each of which is a `noun`.

        The race detector is told too, so that another stream may use the other slots.
        """
        call, buffer = self.call, self.call.buffer(self.name)
        call.rows_read.append((buffer, buffer.footprint(self._part_bytes, parts)))
        real = ~self._is_null(parts)
        owners, parts = owners[real], parts[real]
        if found := self.taint(parts):
            rows, at = np.nonzero(found.rows)
            slot, part = divmod(parts[rows[0], at[0]], self.depth)
            problem = (
                f"{call.label(self.name)}: request {owners[rows[0]]} starts from slot {slot}, "
                f"whose {noun} {part} is or was computed from {uninitialised(found.origin)}"
                f"{more(len(set(rows)), 'request')}"
            )
            yield UNWRITTEN_STATE.found(call, problem, ())

    def cost(self, whole: Cost, uses: int) -> Cost:
        """`whole` counts the pool as an input and an output, but only so many slots are moved."""
        nbytes = self.call[self.name].nbytes
        moved = min(uses, 2 * self.capacity) * nbytes // self.capacity
        return whole._replace(bytes=whole.bytes - 2 * nbytes + moved)
