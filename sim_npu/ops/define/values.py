"""What an input may hold. The device does not check this, so the sanitizer does."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.gate.axes import Sizes, formula
from sim_npu.ops.define.poison import POISONED_INDEX, check_indices, more
from sim_npu.tensor.buffer import Data

Shapes = Mapping[str, tuple[int, ...]]

OUT_OF_RANGE = Check(
    "input.out-of-range",
    "error",
    "An index, count or probability lies outside the range that its operator defines.",
    "The device does not check it, and reads other memory or gives an undefined result.",
)
ZERO_DIVISOR = Check(
    "input.zero-divisor",
    "error",
    "A scale is 0, and the kernel divides by it.",
    "Pass the value of one step, such as the largest magnitude over 127.",
)


class Values(Protocol):
    @property
    def checks(self) -> tuple[Check, ...]:
        """Every finding that `sanitize` can give."""

    def sanitize(self, call: Call, slot: str, sizes: Sizes) -> Iterator[Hazard]: ...

    def bounds(self, sizes: Sizes, shapes: Shapes) -> Sequence[float]:
        """The least and greatest valid value, given the axes and every input's shape."""


def read(call: Call, slot: str) -> np.ndarray:
    """An input's values, wherever its slot keeps them."""
    on_host = call.signature.slots[slot].host
    return call.host(slot).reshape(call[slot].shape) if on_host else call.array(slot)


def is_nonzero(values: Data) -> Data:
    """`values != 0`. Floats are judged by their bits, since XLA may count a denormal as 0."""
    if values.dtype.kind in "iub":
        return values != 0
    return values.view(f"u{values.dtype.itemsize}") << 1 != 0  # Without the sign bit.


@dataclass(frozen=True)
class Within:
    """Values from `low` to `high`, both included and both formulas: `Within(0, "rows - 1")`."""

    low: float | str
    high: float | str
    padding: int | None = None
    """One more value, which marks an entry as unused."""
    checks = (POISONED_INDEX, OUT_OF_RANGE)

    def bounds(self, sizes: Sizes, shapes: Shapes) -> Sequence[float]:
        return [formula(str(bound))(sizes) for bound in (self.low, self.high)]

    def sanitize(self, call: Call, slot: str, sizes: Sizes) -> Iterator[Hazard]:
        on_host, is_index = call.signature.slots[slot].host, call[slot].dtype.numpy.kind in "iu"
        values = read(call, slot) if on_host or is_index else call.nearest(slot)
        if is_index and not on_host:
            yield from check_indices(call, slot)
        low, high = self.bounds(sizes, {})
        if (outside := ((values < low) | (values > high)) & (values != self.padding)).any():
            values, stray = np.asarray(values).ravel(), np.flatnonzero(outside)
            problem = f"position {stray[0]} is {values[stray[0]]}, outside {low} to {high}"
            problem += more(stray.size, "position")
            yield OUT_OF_RANGE.found(call, f"{call.label(slot)}: {problem}")


@dataclass(frozen=True)
class Divisor:
    """The values of a scale that is divided by."""

    checks = (ZERO_DIVISOR,)

    def bounds(self, sizes: Sizes, shapes: Shapes) -> Sequence[float]:
        return 0.02, 0.05

    def sanitize(self, call: Call, slot: str, sizes: Sizes) -> Iterator[Hazard]:
        if not (usable := is_nonzero(call.nearest(slot))).all():
            zeros = np.flatnonzero(~usable)
            problem = f"position {zeros[0]} is 0{more(zeros.size, 'position')}"
            yield ZERO_DIVISOR.found(call, f"{call.label(slot)}: {problem}")
