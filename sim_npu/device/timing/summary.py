"""A trace's totals, and the roofline that they are set against."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from sim_npu._units import format_bytes
from sim_npu.device.chips import Chip
from sim_npu.device.tasks.task import Demand

BASES = ("measured", "extrapolated", "bound")
"""What an estimate can rest on, the firmest first."""


def lower_bound(chip: Chip, demand: Demand) -> float:
    """The roofline time in seconds: the chip cannot be quicker, and is always slower."""
    arithmetic = demand.flops / (chip.peak_flops * (2 if demand.int8 else 1))
    return max(arithmetic, demand.bytes / chip.bandwidth if chip.bandwidth else 0.0)


def explain_bound(chip: Chip) -> str:
    text = f"The roofline time of {chip.name} is a lower bound, not a prediction."
    if not chip.bandwidth:
        text += " This chip's bandwidth is not known, so it counts arithmetic alone."
    return text


@dataclass(frozen=True)
class Totals:
    """One operator's launches. `seconds_here` is on this machine, and includes compiling."""

    count: int = 0
    seconds_here: float = 0.0
    flops: int = 0
    bytes: int = 0
    lower_bound_seconds: float = 0.0
    estimated_seconds: float = 0.0
    low_seconds: float = 0.0
    high_seconds: float = 0.0
    basis: str = "measured"
    """The weakest of its launches' estimates."""

    def with_estimate(self, args: dict[str, Any]) -> "Totals":
        """`args` are those of a launch's event."""
        times = {
            f"{name}_seconds": getattr(self, f"{name}_seconds") + args[f"{name}_us"] / 1e6
            for name in ("estimated", "low", "high")
        }
        return replace(self, **times, basis=max(self.basis, args["basis"], key=BASES.index))

    def plus(self, seconds: float, demand: Demand, bound: float) -> "Totals":
        return replace(
            self,
            count=self.count + 1,
            seconds_here=self.seconds_here + seconds,
            flops=self.flops + demand.flops,
            bytes=self.bytes + demand.bytes,
            lower_bound_seconds=self.lower_bound_seconds + bound,
        )


@dataclass(frozen=True)
class Summary:
    """Everything that a trace saw, dropped events included. `str` gives a table."""

    chip: str
    operators: dict[str, Totals]
    blocking_transfers: int
    """Copies to, from or within the device that the host waited for."""
    blocking_bytes: int
    synchronizations: int
    peak_memory_bytes: int
    findings: int
    failures: int
    dropped_events: dict[str, int]
    """By kind, how many events the file lacks because the trace was full."""
    note: str
    device_seconds: float = 0.0
    """Estimated, from the first launch to the end of the last, with overlap and stalls."""
    streams_idle_seconds: float = 0.0
    """Estimated: how long streams stood waiting for the host to queue their next task."""
    host_stalled_seconds: float = 0.0

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [
            *self._table(),
            f"Blocking transfers  {self.blocking_transfers} ({format_bytes(self.blocking_bytes)})",
            f"Synchronizations    {self.synchronizations}",
            f"Peak memory         {format_bytes(self.peak_memory_bytes)}",
            f"Device time         about {1e3 * self.device_seconds:.3f} ms; streams wait "
            f"{1e3 * self.streams_idle_seconds:.3f} for the host, and the host "
            f"{1e3 * self.host_stalled_seconds:.3f} for them",
        ]
        if self.findings or self.failures:
            lines.append(f"Findings, failures  {self.findings}, {self.failures}")
        if self.dropped_events:
            kinds = ", ".join(f"{count} {kind}" for kind, count in self.dropped_events.items())
            lines.append(f"Dropped events      {kinds}; the totals include them")
        return "\n".join(lines)

    def _table(self) -> list[str]:
        if not self.operators:
            return ["No launches."]
        rows: list[tuple[str, ...]] = [
            (
                "operator",
                "count",
                "ms here",
                "GFLOP",
                "bytes",
                "lower bound, us",
                "estimate, us",
                "range",
                "basis",
            )
        ]
        rows += [
            (
                name if name.isprintable() else ascii(name),
                str(each.count),
                f"{each.seconds_here * 1e3:.2f}",
                f"{each.flops / 1e9:.3f}",
                format_bytes(each.bytes),
                f"{each.lower_bound_seconds * 1e6:.2f}",
                f"{each.estimated_seconds * 1e6:.0f}",
                f"{each.low_seconds * 1e6:.0f}-{each.high_seconds * 1e6:.0f}",
                each.basis,
            )
            for name, each in self.operators.items()
        ]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
        return [*lines, self.note]
