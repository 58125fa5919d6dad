"""Events: the only thing, beside the host's waiting, that orders one stream after another."""

import time
import weakref
from typing import TYPE_CHECKING

from sim_npu.device.ordering import Clock, advance
from sim_npu.device.refusals import CAPTURED_EVENT, ELAPSED
from sim_npu.device.tasks import Task

if TYPE_CHECKING:
    from sim_npu.device.stream import Stream


class _Record(Task):
    kind, name = "event", "record"

    def __init__(self, event: "Event", stream: "Stream") -> None:
        self.event, self.stream = event, stream
        recording = None if event.external else stream.recording
        self.recording = weakref.ref(recording) if recording else None
        """Set if captured. Weak, or an event would keep the recording's buffers alive."""
        self.seen = dict(recording.seen[stream]) if recording else {}
        self.clock: Clock | None = None
        self.seconds = 0.0

    def run(self, clock: Clock) -> None:
        self.clock, self.seconds = dict(clock), time.perf_counter()
        self.event._signal = self.clock


class _Wait(Task):
    kind, name = "event", "wait"

    def __init__(self, record: _Record) -> None:
        self.record = record

    def ready(self) -> bool:
        return self.record.clock is not None

    def run(self, clock: Clock) -> None:
        advance(clock, self.record.clock or {})


class _Consume(Task):
    kind, name = "event", "wait"

    def __init__(self, event: "Event") -> None:
        self.event = event

    def ready(self) -> bool:
        return self.event._signal is not None

    def run(self, clock: Clock) -> None:
        advance(clock, self.event._signal or {})
        self.event._signal = None


class Event:
    """A point in a stream's work.

    A wait for an ordinary event refers to its latest record, and is nothing if there is none.
    A wait for an `external` one holds its stream back until a record, earlier or later, and uses
    that record up. Captured, it lets the host pause each replay while it updates tasks.
    """

    def __init__(self, *, external: bool = False) -> None:
        self.external = external
        self._latest: _Record | None = None
        self._signal: Clock | None = None

    def record(self, stream: "Stream") -> None:
        """Marks everything that has been queued on `stream` so far."""
        self._latest = _Record(self, stream)
        stream.submit(self._latest)

    def wait(self, stream: "Stream") -> None:
        """Holds back `stream`, not the host. Waiting for a captured event joins its capture."""
        if self.external:
            stream.submit(_Consume(self))
        elif self._latest and self._latest.recording:
            if recording := self._latest.recording():
                recording.join(stream)
                if stream.recording is recording:
                    advance(recording.seen[stream], self._latest.seen)
                    stream.submit(_Wait(self._latest))
        elif self._latest:
            stream.submit(_Wait(self._latest))

    def query(self) -> bool:
        """Whether the recorded work is done. If so, the host has in effect waited for it."""
        if self._latest and self._latest.clock is None and not self._latest.recording:
            return False
        self.synchronize()
        return True

    def synchronize(self) -> None:
        if (record := self._latest) is None:
            return
        if record.recording:
            problem = "Cannot wait on the host for an event that was recorded during a capture"
            raise CAPTURED_EVENT.error(problem)
        scheduler = record.stream.scheduler
        scheduler.wait("event", lambda: record.clock is not None, lambda: record.clock or {})

    def elapsed_time(self, end: "Event") -> float:
        """Milliseconds from this event to `end`, on this machine: they say nothing of an NPU."""
        first, last = self._latest, end._latest
        if not (first and last and first.seconds and last.seconds and first.stream is last.stream):
            raise ELAPSED.error("Elapsed time needs two events that have completed on one stream")
        return 1e3 * (last.seconds - first.seconds)
