"""Group lists, which give consecutive rows to experts. The device does not check their values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.gate.axes import Sizes, formula
from sim_npu.ops.define.poison import POISONED_INDEX, check_indices
from sim_npu.ops.define.values import Shapes

BAD_GROUPS = Check(
    "groups.invalid-list",
    "error",
    "A group list has a negative count or a falling total, or covers more rows than there are.",
    "Check whether the call takes counts or running totals.",
)
UNCOVERED_ROWS = Check(
    "groups.uncovered-rows",
    "warning",
    "A group list that should cover every row ends early, which leaves the rest unwritten.",
    "Make the last total the number of rows.",
)


@dataclass(frozen=True)
class Groups:
    """The values of a list that shares out `rows`, a formula, as running totals or as counts."""

    totals: bool
    rows: str = "rows"
    complete: bool = False
    """Whether it should cover every row. Otherwise spare rows are normal, and stay unwritten."""
    checks = (POISONED_INDEX, BAD_GROUPS, UNCOVERED_ROWS)

    def bounds(self, sizes: Sizes, shapes: Shapes) -> Sequence[float]:
        return 0, formula(self.rows)(sizes)

    def owners(self, call: Call, slot: str) -> np.ndarray:
        """The group of each row that a valid list covers."""
        counts = _counts(call.array(slot).tolist(), self.totals)
        return np.repeat(np.arange(len(counts), dtype=np.int32), counts)

    def sanitize(self, call: Call, slot: str, sizes: Sizes) -> Iterator[Hazard]:
        yield from check_indices(call, slot)
        values, rows, label = call.array(slot).tolist(), formula(self.rows)(sizes), call.label(slot)
        if fault := _fault(values, self.totals, rows):
            meant, other = ("running totals", "counts")[:: 1 if self.totals else -1]
            hint = (
                "" if _fault(values, not self.totals, rows) else f"; it would be valid as {other}"
            )
            yield BAD_GROUPS.found(call, f"{label}: read as {meant}, {fault}{hint}")
        elif self.complete and (covered := sum(_counts(values, self.totals))) < rows:
            yield UNCOVERED_ROWS.found(call, f"{label}: covers {covered} of {rows} rows")

    def draw(self, rng: np.random.Generator, groups: int, sizes: Sizes) -> np.ndarray:
        """Uneven groups, some perhaps empty, that cover every row."""
        counts = rng.multinomial(formula(self.rows)(sizes), rng.dirichlet(np.ones(groups)))
        return counts.cumsum() if self.totals else counts


def _counts(values: list[int], totals: bool) -> list[int]:
    return [b - a for a, b in zip([0, *values], values, strict=False)] if totals else values


def _fault(values: list[int], totals: bool, rows: int) -> str:
    counts = _counts(values, totals)
    if min(counts) < 0:
        return f"it gives group {counts.index(min(counts))} a count of {min(counts)}"
    return f"it covers {sum(counts)} rows of {rows}" if sum(counts) > rows else ""
