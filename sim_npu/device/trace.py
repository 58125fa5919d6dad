"""Traces: what a device did and when, in the Chrome trace format that Perfetto opens."""

import json
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

from sim_npu._atomic import write_atomically
from sim_npu.device.activity import Activity, Observer
from sim_npu.device.chips import Chip
from sim_npu.device.summary import Summary, Totals, explain_bound, lower_bound
from sim_npu.device.tasks import Demand
from sim_npu.errors import LaunchError

__all__ = ["Trace"]

MAX_EVENTS = 100_000
_RESERVE = 1000
"""Further room for findings and failures, which a long run must not crowd out."""
_LONGEST_TEXT = 2000
_PROCESS = 1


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
        self._dropped: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._operators: dict[str, Totals] = {}
        self._peak = 0
        self._tracks = {"host": 1}
        self._hosts = {threading.get_ident(): "host"}
        self._running: dict[int, list[int]] = {}
        """For each thread, the streams whose tasks it is inside."""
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
        nanoseconds = activity.end - activity.start
        if task := activity.task:
            if place := task.name.partition(" at ")[2]:
                args["from"] = _text(place)
            demand = task.demand() if activity.error is None else Demand()
            if kind == "launch":
                bound = lower_bound(self._chip, demand)
                args |= demand._asdict() | {"lower_bound_us": bound * 1e6}
                if task.backends:
                    args["backend"] = ", ".join(sorted(task.backends))
                totals = self._operators.get(name, Totals())
                self._operators[name] = totals.plus(nanoseconds / 1e9, demand, bound)
            elif kind == "copy":
                args["bytes"] = demand.bytes
        elif kind == "sync":
            self._counts["sync"] += 1
            name = f"synchronize {name}"
        elif kind == "copy" and activity.error is None and name != "host to host":
            self._counts.update(transfers=1, transferred=args["bytes"])
        name += " (replay)" if args.get("replay") else ""
        self._add(kind, name, activity.start, args, ph="X", dur=nanoseconds / 1e3)

    def _memory(self, when: int, in_use: int) -> None:
        self._peak = max(self._peak, in_use)
        self._add("memory", "device memory", when, {"bytes": in_use}, ph="C")

    def _instant(self, kind: str, name: str, when: int, details: dict[str, Any]) -> None:
        self._counts[kind] += 1
        args = {key: _text(value) for key, value in details.items()}
        self._add(kind, _text(name), when, args, ph="i", s="t")

    def _add(self, kind: str, name: str, when: int, args: dict[str, Any], **fields: Any) -> None:
        if len(self._events) >= self._max_events + (_RESERVE if fields["ph"] == "i" else 0):
            self._dropped[kind] += 1
            return
        event = {"name": name, "cat": kind, "ts": (when - self._origin) / 1e3, "pid": _PROCESS}
        track = 1 if kind == "memory" else self._track()
        self._events.append(event | fields | {"tid": track, "args": args})

    def _track(self) -> int:
        """The running task's stream, or the host. Threads' waits overlap, so each has a track."""
        thread = threading.get_ident()
        if streams := self._running.get(thread):
            name = f"stream {streams[-1]}"
        else:
            name = self._hosts.setdefault(thread, f"host, thread {len(self._hosts) + 1}")
        return self._tracks.setdefault(name, len(self._tracks) + 1)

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
        )

    def save(self, path: str | Path) -> None:
        """Writes the trace so far, atomically, as JSON that ui.perfetto.dev opens."""
        events = sorted(self._events.copy(), key=lambda event: (event["ts"], -event.get("dur", 0)))
        titles = [("process_name", 1, _text(f"simulated {self._chip.name}"))]
        titles += [("thread_name", track, name) for name, track in self._tracks.copy().items()]
        metadata = [
            {"name": kind, "ph": "M", "pid": _PROCESS, "tid": track, "args": {"name": name}}
            for kind, track, name in titles
        ]
        document = {"traceEvents": metadata + events, "otherData": self.summary().to_json()}
        with write_atomically(path) as file:
            file.write(json.dumps(document, allow_nan=False, separators=(",", ":")).encode())
