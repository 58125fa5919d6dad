"""Estimates of device time, from curves that were fitted to published measurements."""

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from sim_npu.device.chips import Chip, find_chip
from sim_npu.device.tasks.task import Demand

Basis = Literal["measured", "extrapolated", "bound"]
"""What an estimate can rest on, the firmest first."""
VERSION = 1
_SHORTEST, _SHORTEST_ATTENTION = 5e-6, 22e-6
"""The shortest published times of any kernel, and of attention."""
_ABOVE_BOUND, _FAR_ABOVE_BOUND = 1.5, 4
"""Assumed for work without measurements, from how far the measured kinds lie above their bounds."""
_BEYOND = 1.5
"""How much wider a range is, on each side, beyond the measurements."""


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
        narrower = own.bandwidth / chip.bandwidth if own.bandwidth and chip.bandwidth else 1
        whole = seconds = self.seconds(demand.flops * slower, demand.bytes * narrower, demand.parts)
        if demand.bytes < self.bytes[0]:  # What looks fixed in large launches need not be.
            excess = max(self.fixed - _SHORTEST_ATTENTION, 0)
            seconds -= excess * (1 - demand.bytes / self.bytes[0])
        spans = (self.flops, demand.flops), (self.bytes, demand.bytes), (self.parts, demand.parts)
        alike = own.generation == chip.generation and self.int8 == demand.int8
        if alike and self.held_out_errors and all(low <= x <= high for (low, high), x in spans):
            return Estimate(seconds, seconds * self.spread[0], seconds * self.spread[1], "measured")
        low, high = seconds * self.spread[0] / _BEYOND, whole * self.spread[1] * _BEYOND
        return Estimate(seconds, low, high, "extrapolated")


class Timing:
    def __init__(self, curves: Sequence[Curve]) -> None:
        self.curves = list(curves)

    def curve(self, demand: Demand, op: str = "", chip: Chip | None = None) -> Curve | None:
        """That of the implementation `op` if there is one, or else the best measured."""

        def merit(curve: Curve) -> tuple[Any, ...]:
            same = curve.op == op
            here = same and chip is not None and find_chip(curve.chip).generation == chip.generation
            return same, curve.int8 == demand.int8, here, curve.rows

        return max((c for c in self.curves if c.kind == demand.kind), key=merit, default=None)

    def estimate(self, chip: Chip, demand: Demand, op: str = "") -> Estimate:
        if demand.kind and (curve := self.curve(demand, op, chip)):
            return curve.estimate(chip, demand)
        bound = lower_bound(chip, demand)
        high = _SHORTEST_ATTENTION + _FAR_ABOVE_BOUND * bound
        return Estimate(_SHORTEST + _ABOVE_BOUND * bound, bound, high, "bound")

    def to_json(self) -> str:
        lines = ",\n".join(json.dumps(asdict(curve)) for curve in self.curves)
        return f'{{"version": {VERSION}, "curves": [\n{lines}\n]}}\n'

    @classmethod
    def load(cls, path: Any) -> Self:
        try:
            document = json.loads(path.read_bytes())
            if document["version"] != VERSION:
                raise ValueError(f"it has version {document['version']!r}")
            timing = cls([Curve(**fields) for fields in document["curves"]])
            for curve in timing.curves:
                if not 0 < curve.estimate(find_chip(curve.chip), Demand(1, 1)).seconds < 1e3:
                    raise ValueError(f"its curve for {curve.kind} gives no time")
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            problem = f"expected timing curves of version {VERSION}, as --refit writes them"
            raise ValueError(f"{path}: {problem} ({error}).") from None
        return timing


def current() -> Timing:
    """The shipped curves, or those in the file that `SIM_NPU_TIMING` names."""
    own = os.environ.get("SIM_NPU_TIMING")
    return Timing.load(Path(own)) if own else shipped()


@functools.cache
def shipped() -> Timing:
    return Timing.load(resources.files("sim_npu.configs").joinpath("timing.json"))
