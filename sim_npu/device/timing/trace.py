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
from sim_npu.device.timing.model import lower_bound
from sim_npu.device.timing.stopwatch import Stopwatch
from sim_npu.device.timing.summary import TIMES, Summary, Totals
from sim_npu.errors import LaunchError
from sim_npu.verdict.journal import Process

Event = dict[str, Any]

NOTICE = (
    "Simulated by sim-npu: nothing here was measured on an NPU. Times on the tracks named "
    "'estimated' are estimates from a model, and all others are the simulating machine's."
)
_LABEL = "estimates and simulation only: not measured on an NPU"
MAX_EVENTS = 100_000
_RESERVE = 1000
"""Further room for findings and failures, which a long run must not crowd out."""
_LONGEST_TEXT = 2000
_PROCESS = 1
_ESTIMATE, _MARK, _REPLAY = "estimate", "mark", " (replay)"


def _text(value: object) -> str:
    """Bounded and valid Unicode: a file's name may hold bytes that JSON readers refuse."""
    return str(value)[:_LONGEST_TEXT].encode("utf-8", "backslashreplace").decode()


def _on(device: int) -> str:
    """What ends the name of a later device's track."""
    return f", npu:{device}" if device else ""


class Trace(Observer):
    """Made by `Device.trace()`. It keeps numbers and names, never tasks, buffers or exceptions.

    It takes no lock. The device reports each kind of activity under a lock of its own, and the
    collector can report a release from anywhere, so one more could deadlock.
    """

    def __init__(self, chip: Chip, in_use: int | None, max_events: int = MAX_EVENTS) -> None:
        if not isinstance(max_events, int) or max_events < 0:
            raise ValueError(f"Expected max_events to be an integer from 0, got {max_events!r}.")
        self._chip, self._max_events = chip, max_events
        self._origin = time.perf_counter_ns()
        self._events: list[Event] = []
        self._lengths: Counter[int] = Counter()
        self._dropped: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._operators: dict[str, Totals] = {}
        self._processes = {_PROCESS: f"simulated {chip.name}"}
        self._tracks = {(_PROCESS, "host"): 1}
        self._hosts = {threading.get_ident(): "host"}
        self._running: dict[int, list[str]] = {}
        """For each thread, the streams whose tasks it is inside."""
        self._stopwatch, self._peak = Stopwatch(chip), 0
        self._device_us = self._idle_us = self._stalled_us = 0.0
        self._last_failure = (0, "")
        self._metadata: dict[str, Any] = {}
        self._ranges: set[int] = set()
        """Those that have begun in this trace, and not ended."""
        if in_use is not None:
            self._memory(self._origin, in_use)

    def before(self, activity: Activity) -> None:
        if activity.stream is not None:
            streams = self._running.setdefault(threading.get_ident(), [])
            if activity.order is None and streams:  # A part of the running task.
                streams.append(streams[-1])
            else:
                device = activity.order.queue.memory.index if activity.order else 0
                streams.append(f"stream {activity.stream}{_on(device)}")

    def after(self, activity: Activity) -> None:
        if activity.kind == "memory":
            self._memory(activity.end, activity.details["in_use"], activity.details["device"])
        elif activity.kind == _MARK:
            self._mark(activity)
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
        kind, task, args = activity.kind, activity.task, dict(activity.details)
        name, succeeded = _text(activity.name), activity.error is None
        demand = task.demand() if task and succeeded else Demand()
        if task and task.place:
            args["from"] = _text(task.place)
        if kind == "launch":
            *seconds, basis = lower_bound(self._chip, demand), *self._stopwatch.estimate(demand)
            args |= {"flops": demand.flops, "bytes": demand.bytes, "int8": demand.int8}
            args |= {f"{key}_us": 1e6 * x for key, x in zip(TIMES, seconds, strict=True)}
            args["basis"] = basis
            if task.backends:
                args["backend"] = ", ".join(sorted(task.backends))
        elif kind == "copy" and task:
            args["bytes"] = demand.bytes
        blocking = kind == "copy" and succeeded and not task and name != "host to host"
        name = "synchronize " * (kind == "sync") + name + _REPLAY * bool(args.get("replay"))
        length = (activity.end - activity.start) / 1e3
        self._add(kind, name, activity.start, args, ph="X", dur=length, blocking=blocking)
        if activity.order is not None and kind != "event" and succeeded:
            self._on_device(activity, demand, f"{name} (estimated)", args)

    def _on_device(self, activity: Activity, demand: Demand, name: str, args: Any) -> None:
        """Adds the activity once more, on tracks whose time is the device's."""
        if activity.task:
            start, seconds, idle = self._stopwatch.ran(demand, activity.order)
            device = activity.order.queue.memory.index
            track = f"estimated stream {activity.order.strand.id}{_on(device)}"
        else:
            start, seconds = self._stopwatch.blocked(activity.order.host, args.get("bytes", 0))
            idle, track = 0.0, "estimated host"
        if seconds:
            shown = {key: args[key] for key in args.keys() & {"low_us", "high_us", "basis", "from"}}
            shown |= {"end_us": 1e6 * (start + seconds), "idle_before_us": 1e6 * idle}
            event = {"name": name, "cat": _ESTIMATE, "dur": 1e6 * seconds, "args": shown}
            self._record(_PROCESS, track, event | {"ts": self._origin + round(1e9 * start)})

    def _mark(self, activity: Activity) -> None:
        """Ranges may overlap and cross threads, so they are Chrome's asynchronous events."""
        details, name = activity.details, _text(activity.name)
        args, number = {"domain": _text(details["domain"])}, details.get("begins")
        if number:
            self._ranges.add(number)
        elif number := details.get("ends"):
            if number not in self._ranges:
                return
            self._ranges.remove(number)
        phase = "b" if "begins" in details else "e" if number else "n"
        self._add(_MARK, name, activity.end, args, ph=phase, id2={"local": f"{number}"})
        if queue := activity.order:
            when = self._origin + round(1e9 * self._stopwatch.marked(queue.clock))
            twin = {"local": f"{number} estimated"}
            self._add(_MARK, f"{name} (estimated)", when, args, ph=phase, id2=twin)

    def _include(self, process: str, track: str, event: Event) -> None:
        """Adds an event of another recorder, whose time is `perf_counter_ns`."""
        numbers = {name: number for number, name in self._processes.items()}
        number = numbers.get(process, max(self._processes) + 1)
        self._processes[number] = process
        self._record(number, track, event)

    def _memory(self, when: int, in_use: int, device: int = 0) -> None:
        self._add("memory", f"device memory{_on(device)}", when, {"bytes": in_use}, ph="C")

    def _instant(self, kind: str, name: str, when: int, details: dict[str, Any]) -> None:
        args = {key: _text(value) for key, value in details.items()}
        self._add(kind, _text(name), when, args, ph="i", s="t")

    def _add(self, kind: str, name: str, when: int, args: dict[str, Any], **fields: Any) -> None:
        event = {"name": name, "cat": kind, "ts": when, "args": args} | fields
        self._record(_PROCESS, "host" if kind == "memory" else self._track(), event)

    def _record(self, process: int, track: str, event: Event) -> None:
        """Counts an event, and keeps it if there is room. Its "blocking" is only counted."""
        kind, args = event["cat"], event["args"]
        if kind == _ESTIMATE:
            return self._record_estimate(process, track, event)
        self._counts[kind] += 1
        if kind == "memory":
            self._peak = max(self._peak, args["bytes"])
        if event.pop("blocking", False):
            self._counts.update(transfers=1, transferred=args["bytes"])
        if kind == "launch":
            operator = event["name"].removesuffix(_REPLAY)
            self._operators[operator] = self._operators.get(operator, Totals()).plus(event)
        if self._lengths[process] < self._max_events + (_RESERVE if event["ph"] == "i" else 0):
            self._lengths[process] += 1
            self._keep(process, track, event)
        else:
            self._dropped[kind] += 1

    def _record_estimate(self, process: int, track: str, event: Event) -> None:
        """It is kept if its twin in this machine's time was."""
        self._device_us = max(self._device_us, event["args"]["end_us"])
        self._idle_us += event["args"]["idle_before_us"]
        self._stalled_us += event["dur"] * track.endswith("host")
        if self._lengths[process] < self._max_events:  # As a pair, so that "X" means this machine.
            end = event["ts"] + max(int(1e3 * event.pop("dur")) - 1, 0)
            self._keep(process, track, event | {"ph": "B"})
            self._keep(process, track, event | {"ph": "E", "ts": end, "args": {}})

    def _keep(self, process: int, track: str, event: Event) -> None:
        number = self._tracks.setdefault((process, track), len(self._tracks) + 1)
        when = (event["ts"] - self._origin) / 1e3
        self._events.append(event | {"ts": when, "pid": process, "tid": number})

    def _track(self) -> str:
        """The running task's stream, or the host. Threads' waits overlap, so each has a track."""
        thread = threading.get_ident()
        if streams := self._running.get(thread):
            return streams[-1]
        return self._hosts.setdefault(thread, f"host, thread {len(self._hosts) + 1}")

    def summary(self) -> Summary:
        """The totals so far. Print it for a table."""
        note = f"The roofline time of {self._chip.name} is a lower bound, not a prediction."
        if not self._chip.bandwidth:
            note += " This chip's bandwidth is not known, so it counts arithmetic alone."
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
            note=note,
            device_seconds=self._device_us / 1e6,
            streams_idle_seconds=self._idle_us / 1e6,
            host_stalled_seconds=self._stalled_us / 1e6,
        )

    def save(self, path: str | Path) -> None:
        """Writes the trace so far, atomically, as JSON that ui.perfetto.dev opens."""
        events = sorted(self._events.copy(), key=lambda event: (event["ts"], -event.get("dur", 0)))
        titles = [("process_name", pid, 1, name) for pid, name in self._processes.items()]
        titles += [("thread_name", pid, n, name) for (pid, name), n in self._tracks.copy().items()]
        heads = [
            {"name": kind, "ph": "M", "pid": pid, "tid": track, "args": {"name": _text(name)}}
            for kind, pid, track, name in titles
        ]
        heads += [
            {"name": "process_labels", "ph": "M", "pid": pid, "tid": 1, "args": {"labels": _LABEL}}
            for pid in self._processes
        ]
        document = {"notice": NOTICE, "metadata": self._metadata, "traceEvents": heads + events}
        document["otherData"] = self.summary().to_json()
        with write_atomically(path) as file:
            file.write(json.dumps(document, allow_nan=False, separators=(",", ":")).encode())


class Forwarder(Trace):
    """Keeps nothing, but sends each track and event on its way to another process's `absorb`."""

    def __init__(self, chip: Chip, in_use: int, send: Callable[[str, Event], object]) -> None:
        self._send = send
        super().__init__(chip, in_use)

    def _record(self, process: int, track: str, event: Event) -> None:
        self._send(track, event)


def absorb(trace: Trace, process: Process | None, track: str, event: Event) -> None:
    """Adds an event of this process, or of the program's first. They share the machine's clock."""
    if process:
        trace._processes[process.pid] = f"{trace._processes[_PROCESS]} in {process}"
    trace._record(process.pid if process else _PROCESS, track, event)
