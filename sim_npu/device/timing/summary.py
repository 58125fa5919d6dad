"""A trace's totals."""

from dataclasses import asdict, dataclass
from typing import Any, get_args

from sim_npu._units import format_bytes
from sim_npu.device.timing.model import Basis

TIMES = ("lower_bound", "estimated", "low", "high")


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

    def plus(self, event: dict[str, Any]) -> "Totals":
        """With the launch that this event of a trace describes."""
        args = event["args"]
        more = {"count": 1, "seconds_here": event["dur"] / 1e6}
        more |= {name: args[name] for name in ("flops", "bytes")}
        more |= {f"{name}_seconds": args[f"{name}_us"] / 1e6 for name in TIMES}
        basis = max(self.basis, args["basis"], key=get_args(Basis).index)
        return Totals(**{name: getattr(self, name) + x for name, x in more.items()}, basis=basis)

    def _cells(self) -> dict[str, str]:
        return {
            "count": str(self.count),
            "ms here": f"{self.seconds_here * 1e3:.2f}",
            "GFLOP": f"{self.flops / 1e9:.3f}",
            "bytes": format_bytes(self.bytes),
            "lower bound, us": f"{self.lower_bound_seconds * 1e6:.2f}",
            "estimate, us": f"{self.estimated_seconds * 1e6:.0f}",
            "range": f"{self.low_seconds * 1e6:.0f}-{self.high_seconds * 1e6:.0f}",
            "basis": self.basis,
        }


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
        rows = [["operator", *Totals()._cells()]]
        for name, totals in self.operators.items():
            rows.append([name if name.isprintable() else ascii(name), *totals._cells().values()])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
        return [*lines, self.note]
