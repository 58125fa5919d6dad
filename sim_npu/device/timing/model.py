"""Estimates of device time, from curves that were fitted to published measurements."""

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sim_npu._atomic import write_atomically
from sim_npu.device.chips import Chip, find_chip
from sim_npu.device.tasks.task import Demand

Basis = Literal["measured", "extrapolated", "bound"]
"""What an estimate can rest on, the firmest first."""
VERSION = 2
"""A file of refitted curves holds only those. In version 1 it also held copies of shipped ones."""
_WITHDRAWN = ["catlass@0dfcf9df"]
"""The sources of curves that were shipped with version 1, and no longer are."""
_SHORTEST, _SHORTEST_ATTENTION = 5e-6, 22e-6
"""The shortest published times of any kernel, and of attention."""
_ABOVE_BOUND, _FAR_ABOVE_BOUND = 1.5, 4
"""Assumed for work without measurements, from how far the measured kinds lie above their bounds."""
_BEYOND = 1.5
"""How much wider a range is, on each side, beyond the measurements."""
_FLOAT32_SLOWDOWN = 4
"""Huawei's data sheets give float32 about a quarter of the 16-bit peak."""


def lower_bound(chip: Chip, demand: Demand) -> float:
    """The roofline time in seconds: the chip cannot be quicker, and is always slower."""
    arithmetic = demand.flops / (chip.peak_flops * (2 if demand.int8 else 1))
    return max(arithmetic, demand.bytes / chip.bandwidth if chip.bandwidth else 0.0)


class Estimate(NamedTuple):
    """In seconds. `basis` says whether it lies within measurements, beyond them, or has none."""

    seconds: float
    low: float
    high: float
    basis: Basis


@dataclass(frozen=True)
class Curve:
    """`fixed + per_part * parts`, plus a p-norm of arithmetic time and memory time."""

    kind: str
    op: str
    chip: str
    int8: bool
    fixed: float
    per_part: float
    flops_per_second: float
    bytes_per_second: float
    p: float
    rows: int = 0
    spread: Sequence[float] = (0.5, 2.0)
    """Measured over estimated time, at the 5th and 95th percentile of rows held out of the fit."""
    held_out_errors: Sequence[float] | None = None
    """The median and 90th percentile of their relative errors."""
    flops: Sequence[int] = (0, 0)
    bytes: Sequence[int] = (0, 0)
    parts: Sequence[int] = (0, 0)
    sources: Sequence[str] = ()

    def seconds(self, flops: Any, nbytes: Any, parts: Any) -> Any:
        times = flops / self.flops_per_second, nbytes / self.bytes_per_second
        norm = sum((1e6 * time) ** self.p for time in times) ** (1 / self.p) / 1e6
        return self.fixed + self.per_part * parts + norm

    def estimate(self, chip: Chip, demand: Demand) -> Estimate:
        own = find_chip(self.chip)
        slower = own.peak_flops / chip.peak_flops * 2.0 ** (self.int8 - demand.int8)
        slower *= _FLOAT32_SLOWDOWN if demand.other_dtype == "float32" else 1
        narrower = own.bandwidth / chip.bandwidth if own.bandwidth and chip.bandwidth else 1
        whole = seconds = self.seconds(demand.flops * slower, demand.bytes * narrower, demand.parts)
        if demand.bytes < self.bytes[0]:  # What looks fixed in large launches need not be.
            excess = max(self.fixed - _SHORTEST_ATTENTION, 0)
            seconds -= excess * (1 - demand.bytes / self.bytes[0])
            if self.kind.startswith("attention"):  # Nor need large launches show what is fixed.
                smallest = self.seconds(self.flops[0], self.bytes[0], self.parts[0])
                seconds = max(seconds, min(smallest, _SHORTEST_ATTENTION))
                whole = max(whole, seconds)
        spans = (self.flops, demand.flops), (self.bytes, demand.bytes), (self.parts, demand.parts)
        alike = own.name == chip.name and self.int8 == demand.int8 and not demand.other_dtype
        if alike and self.held_out_errors and all(low <= x <= high for (low, high), x in spans):
            return Estimate(seconds, seconds * self.spread[0], seconds * self.spread[1], "measured")
        low, high = seconds * self.spread[0] / _BEYOND, whole * self.spread[1] * _BEYOND
        return Estimate(seconds, low, high, "extrapolated")


class Timing:
    """Shipped curves also serve chips that have none. A refitted curve serves only its own."""

    def __init__(self, shipped: Sequence[Curve], refitted: Sequence[Curve] = ()) -> None:
        self.shipped, self.refitted = list(shipped), list(refitted)

    def with_curves(self, curves: Sequence[Curve]) -> "Timing":
        """With these in place of what was refitted earlier for their kind, dtype and chip."""
        covered = {(curve.kind, curve.int8, curve.chip) for curve in curves}
        kept = (c for c in self.refitted if (c.kind, c.int8, c.chip) not in covered)
        return Timing(self.shipped, [*curves, *kept])

    def curve(self, demand: Demand, op: str = "", chip: Chip | None = None) -> Curve | None:
        """For the dtype, the chip's own before any other. Among those it is that of the
        implementation `op`, or else a refitted one, or else the best measured."""
        name = chip and chip.name

        def merit(choice: tuple[Curve, bool]) -> tuple[Any, ...]:
            curve, refitted = choice
            same = curve.op == op
            near = same and chip is not None and find_chip(curve.chip).generation == chip.generation
            return curve.int8 == demand.int8, curve.chip == name, same, refitted, near, curve.rows

        choices = [(c, True) for c in self.refitted if c.kind == demand.kind and c.chip == name]
        choices += [(c, False) for c in self.shipped if c.kind == demand.kind]
        return max(choices, key=merit)[0] if choices else None

    def estimate(self, chip: Chip, demand: Demand, op: str = "") -> Estimate:
        if demand.kind and (curve := self.curve(demand, op, chip)):
            return curve.estimate(chip, demand)
        bound = lower_bound(chip, demand)
        high = _SHORTEST_ATTENTION + _FAR_ABOVE_BOUND * bound
        return Estimate(_SHORTEST + _ABOVE_BOUND * bound, bound, high, "bound")


def write_curves(path: Path, curves: Sequence[Curve]) -> None:
    lines = ",\n".join(json.dumps(asdict(curve)) for curve in curves)
    with write_atomically(path) as file:
        file.write(f'{{"version": {VERSION}, "curves": [\n{lines}\n]}}\n'.encode())


def read_curves(path: Any) -> list[Curve]:
    try:
        document = json.loads(path.read_bytes())
        if document["version"] not in (1, VERSION):
            raise ValueError(f"it has version {document['version']!r}")
        curves = [Curve(**fields) for fields in document["curves"]]
        for curve in curves:
            if not 0 < curve.estimate(find_chip(curve.chip), Demand(1, 1)).seconds < 1e3:
                raise ValueError(f"its curve for {curve.kind} gives no time")
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        problem = f"expected timing curves of version 1 or {VERSION}, as --refit writes them"
        raise ValueError(f"{path}: {problem} ({error}).") from None
    if document["version"] == 1:
        curves = [c for c in curves if c not in shipped().shipped and c.sources != _WITHDRAWN]
    return [replace(curve, chip=find_chip(curve.chip).name) for curve in curves]


def current() -> Timing:
    """The shipped curves, with the refitted ones in the file that `SIM_NPU_TIMING` names."""
    own = os.environ.get("SIM_NPU_TIMING")
    return Timing(shipped().shipped, read_curves(Path(own))) if own else shipped()


@functools.cache
def shipped() -> Timing:
    return Timing(read_curves(resources.files("sim_npu.configs").joinpath("timing.json")))
