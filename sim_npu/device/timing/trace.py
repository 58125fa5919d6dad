"""Traces: what a device did and when, in the Chrome trace format that Perfetto opens."""

import json
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sim_npu._atomic import write_atomically
from sim_npu.device.chips import Chip
from sim_npu.device.tasks.activity import Activity, Observer
from sim_npu.device.tasks.task import Demand
from sim_npu.device.timing import model as timing
from sim_npu.device.timing.schedule import Schedule
from sim_npu.device.timing.summary import Summary, Totals, explain_bound, lower_bound
from sim_npu.errors import LaunchError
from sim_npu.verdict.journal import Process

__all__ = ["Trace"]

MAX_EVENTS = 100_000
_RESERVE = 1000
"""Further room for findings and failures, which a long run must not crowd out."""
_LONGEST_TEXT = 2000
_PROCESS = 1
_ESTIMATE = "estimate"


def _text(value: object) -> str:
    """Bounded and valid Unicode: a file's name may hold bytes that JSON readers refuse."""
    return str(value)[:_LONGEST_TEXT].encode("utf-8", "backslashreplace").decode()


class Trace(Observer):
    """Made by `Device.trace()`. It keeps numbers and names, never tasks, buffers or exceptions.

    It takes no lock. The device reports each kind of activity under a lock of its own, and the
    collector can report a release from anywhere, so one more could deadlock.
    """

    def __init__(self, chip: Chip, in_use: int, max_events: int = MAX_EVENTS) -> None:
        if not isinstance(max_events, int) or max_events < 0:
            raise ValueError(f"Expected max_events to be an integer from 0, got {max_events!r}.")
        self._chip, self._max_events = chip, max_events
        self._origin = time.perf_counter_ns()
        self._events: list[dict[str, Any]] = []
        self._lengths: Counter[int] = Counter()
        self._dropped: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._operators: dict[str, Totals] = {}
        self._peak = 0
        self._processes = {_PROCESS: f"simulated {chip.name}"}
        self._tracks = {(_PROCESS, "host"): 1}
        self._hosts = {threading.get_ident(): "host"}
        self._running: dict[int, list[int]] = {}
        """For each thread, the streams whose tasks it is inside."""
        self._timing, self._schedule = timing.current(), Schedule()
        self._device_ends: dict[int, float] = {}
        self._waits: Counter[str] = Counter()
        self._last_failure = (0, "")
        self._memory(self._origin, in_use)

    def before(self, activity: Activity) -> None:
        if activity.stream is not None:
            self._running.setdefault(threading.get_ident(), []).append(activity.stream)

    def after(self, activity: Activity) -> None:
        if activity.kind == "memory":
            self._memory(activity.end, activity.details["in_use"])
        elif activity.kind == "finding":
            self._instant("finding", activity.name, activity.end, activity.details)
        else:
            self._span(activity)
            if activity.error is not None:
                self.failed(activity.error, activity.end)
            if activity.stream is not None:
                self._running[threading.get_ident()].pop()

    def failed(self, error: BaseException, when: int | None = None) -> None:
        """Marks a failure: once, however many activities it ends."""
        message = _text(error)
        if (id(error), message) == self._last_failure and when is None:
            return
        self._last_failure = id(error), message
        details = {"message": message}
        if isinstance(error, LaunchError):
            details |= {"status": error.status.name, "phase": error.phase, "rule": error.rule}
        self._instant("failure", type(error).__name__, when or time.perf_counter_ns(), details)

    def _span(self, activity: Activity) -> None:
        kind, name, args = activity.kind, _text(activity.name), dict(activity.details)
        launch, blocking = None, False
        if task := activity.task:
            if place := task.place:
                args["from"] = _text(place)
            demand = task.demand() if activity.error is None else Demand()
            if kind == "launch":
                bound = lower_bound(self._chip, demand)
                args |= {"flops": demand.flops, "bytes": demand.bytes, "int8": demand.int8}
                estimate = self._timing.estimate(self._chip, demand)
                times = dict(zip(("estimated_us", "low_us", "high_us"), estimate[:3], strict=True))
                args |= {key: 1e6 * x for key, x in ({"lower_bound_us": bound} | times).items()}
                args["basis"] = estimate.basis
                if task.backends:
                    args["backend"] = ", ".join(sorted(task.backends))
                launch = name
            elif kind == "copy":
                args["bytes"] = demand.bytes
        elif kind == "sync":
            name = f"synchronize {name}"
        elif kind == "copy" and activity.error is None and name != "host to host":
            blocking = True
        name += " (replay)" if args.get("replay") else ""
        fields = {"dur": (activity.end - activity.start) / 1e3, "of": launch, "blocking": blocking}
        self._add(kind, name, activity.start, args, ph="X", **fields)
        if activity.order is not None and kind != "event" and activity.error is None:
            self._on_device(activity, name, args)

    def _on_device(self, activity: Activity, name: str, args: dict[str, Any]) -> None:
        """Adds the activity once more, on tracks whose time is the device's."""
        seconds = args.get("estimated_us", 0) / 1e6
        if activity.kind == "copy":
            seconds = self._timing.estimate(self._chip, Demand(bytes=args["bytes"])).seconds
        if activity.task is None:
            start, stall = self._schedule.block(activity.order.host, seconds)
            seconds, idle, track = stall, 0.0, "host"
            if not stall:
                return
        else:
            start, idle = self._schedule.place(activity.order, seconds)
            track = f"stream {activity.order.strand.id}"
        shown = {key: args[key] for key in args.keys() & {"low_us", "high_us", "basis", "from"}}
        shown |= {"end_us": 1e6 * (start + seconds), "idle_before_us": 1e6 * idle}
        event = {
            "name": f"{name} (estimated)",
            "cat": _ESTIMATE,
            "dur": 1e6 * seconds,
            "args": shown,
        }
        self._record(
            _PROCESS, f"estimated {track}", event | {"ts": self._origin + round(1e9 * start)}
        )

    def _memory(self, when: int, in_use: int) -> None:
        self._add("memory", "device memory", when, {"bytes": in_use}, ph="C")

    def _instant(self, kind: str, name: str, when: int, details: dict[str, Any]) -> None:
        args = {key: _text(value) for key, value in details.items()}
        self._add(kind, _text(name), when, args, ph="i", s="t")

    def _add(self, kind: str, name: str, when: int, args: dict[str, Any], **fields: Any) -> None:
        event = {"name": name, "cat": kind, "ts": when, "args": args} | fields
        self._record(_PROCESS, "host" if kind == "memory" else self._track(), event)

    def _record(self, process: int, track: str, event: dict[str, Any]) -> None:
        """Counts an event, and keeps it if there is room. "of" and "blocking" are only counted."""
        kind, args = event["cat"], event["args"]
        if kind == _ESTIMATE:
            return self._record_estimate(process, track, event)
        self._counts[kind] += 1
        if kind == "memory":
            self._peak = max(self._peak, args["bytes"])
        if event.pop("blocking", False):
            self._counts.update(transfers=1, transferred=args["bytes"])
        if (operator := event.pop("of", None)) is not None:
            demand, totals = Demand(args["flops"], args["bytes"]), self._operators.get(operator)
            seconds, bound = event["dur"] / 1e6, args["lower_bound_us"] / 1e6
            totals = (totals or Totals()).plus(seconds, demand, bound)
            self._operators[operator] = totals.with_estimate(args)
        self._lengths[process] += 1
        if self._lengths[process] > self._max_events + (_RESERVE if event["ph"] == "i" else 0):
            self._lengths[process] -= 1
            self._dropped[kind] += 1
            return
        self._keep(process, track, event)

    def _record_estimate(self, process: int, track: str, event: dict[str, Any]) -> None:
        """It is kept if its twin in this machine's time was."""
        args = event["args"]
        self._device_ends[process] = max(self._device_ends.get(process, 0), args["end_us"] / 1e6)
        self._waits["device"] += args["idle_before_us"]
        self._waits["host"] += event["dur"] * track.endswith("host")
        if self._lengths[process] < self._max_events:  # As a pair, so that "X" means this machine.
            end = event["ts"] + max(int(1e3 * event.pop("dur")) - 1, 0)
            self._keep(process, track, event | {"ph": "B"})
            self._keep(process, track, event | {"ph": "E", "ts": end, "args": {}})

    def _keep(self, process: int, track: str, event: dict[str, Any]) -> None:
        number = self._tracks.setdefault((process, track), len(self._tracks) + 1)
        when = (event["ts"] - self._origin) / 1e3
        self._events.append(event | {"ts": when, "pid": process, "tid": number})

    def _track(self) -> str:
        """The running task's stream, or the host. Threads' waits overlap, so each has a track."""
        thread = threading.get_ident()
        if streams := self._running.get(thread):
            return f"stream {streams[-1]}"
        return self._hosts.setdefault(thread, f"host, thread {len(self._hosts) + 1}")

    def summary(self) -> Summary:
        """The totals so far. Print it for a table."""
        return Summary(
            chip=self._chip.name,
            operators=dict(self._operators),
            blocking_transfers=self._counts["transfers"],
            blocking_bytes=self._counts["transferred"],
            synchronizations=self._counts["sync"],
            peak_memory_bytes=self._peak,
            findings=self._counts["finding"],
            failures=self._counts["failure"],
            dropped_events=dict(self._dropped),
            note=explain_bound(self._chip),
            device_seconds=max(self._device_ends.values(), default=0.0),
            streams_idle_seconds=self._waits["device"] / 1e6,
            host_stalled_seconds=self._waits["host"] / 1e6,
        )

    def save(self, path: str | Path) -> None:
        """Writes the trace so far, atomically, as JSON that ui.perfetto.dev opens."""
        events = sorted(self._events.copy(), key=lambda event: (event["ts"], -event.get("dur", 0)))
        titles = [("process_name", pid, 1, name) for pid, name in self._processes.items()]
        titles += [("thread_name", pid, n, name) for (pid, name), n in self._tracks.copy().items()]
        metadata = [
            {"name": kind, "ph": "M", "pid": pid, "tid": track, "args": {"name": _text(name)}}
            for kind, pid, track, name in titles
        ]
        document = {"traceEvents": metadata + events, "otherData": self.summary().to_json()}
        with write_atomically(path) as file:
            file.write(json.dumps(document, allow_nan=False, separators=(",", ":")).encode())


class Forwarder(Trace):
    """Keeps nothing, but sends each track and event on its way to another process's `absorb`."""

    def __init__(
        self, chip: Chip, in_use: int, send: Callable[[str, dict[str, Any]], object]
    ) -> None:
        self._send = send
        super().__init__(chip, in_use)

    def _record(self, process: int, track: str, event: dict[str, Any]) -> None:
        self._send(track, event)


def absorb(trace: Trace, process: Process | None, track: str, event: dict[str, Any]) -> None:
    """Adds an event of this process, or of the program's first. They share the machine's clock."""
    if process:
        trace._processes[process.pid] = f"{trace._processes[_PROCESS]} in {process}"
    trace._record(process.pid if process else _PROCESS, track, event)
