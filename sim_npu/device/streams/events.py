"""Events: the only thing, beside the host's waiting, that orders one stream after another."""

import weakref

from sim_npu.device.refusals import CAPTURED_EVENT, ELAPSED
from sim_npu.device.streams.capture import Feed
from sim_npu.device.streams.queues import Wait
from sim_npu.device.tasks.ordering import Clock, advance
from sim_npu.device.tasks.task import Task


class _Signal:
    """A record that no wait has used up. Tasks hold this, so that they keep no event alive."""

    clock: Clock | None = None


class _Record(Task):
    kind, title, stands_alone = "event", "record", True

    def __init__(self, event: "Event", stream: Feed) -> None:
        self.signal, self.stream = event._signal, stream
        recording = None if event.external else stream.recording
        self.recording = weakref.ref(recording) if recording else None
        """Set if captured. Weak, or an event would keep the recording's buffers alive."""
        self.seen = dict(recording.seen[stream]) if recording else {}
        self.clock: Clock | None = None
        self.stopwatch = stream.scheduler.stopwatch() if event._timed else None
        self.seconds = 0.0

    def run(self, clock: Clock) -> None:
        self.clock = self.signal.clock = dict(clock)
        if self.stopwatch:
            self.seconds = self.stopwatch.read(self.stream.scheduler.running)


class Event:
    """A point in a stream's work.

    A wait for an ordinary event refers to its latest record, and is nothing if there is none.
    A wait for an `external` one holds its stream back until a record, earlier or later, and uses
    that record up. Captured, it lets the host pause each replay while it updates tasks.
    """

    def __init__(self, *, external: bool = False) -> None:
        self.external = external
        self._latest: _Record | None = None
        self._signal, self._timed = _Signal(), not external

    @classmethod
    def _untimed(cls) -> "Event":
        """One that only orders. Launches are estimated for as long as any other is alive."""
        event = cls()
        event._timed = False
        return event

    def record(self, stream: Feed) -> None:
        """Marks everything that has been queued on `stream` so far."""
        self._latest = _Record(self, stream)
        stream.submit(self._latest)

    def wait(self, stream: Feed) -> None:
        """Holds back `stream`, not the host. Waiting for a captured event joins its capture."""
        if self.external:
            stream.submit(Wait(self._signal, uses_up=True))
        elif self._latest and self._latest.recording:
            if recording := self._latest.recording():
                recording.join(stream)
                if stream.recording is recording:
                    advance(recording.seen[stream], self._latest.seen)
                    stream.submit(Wait(self._latest))
        elif self._latest:
            stream.submit(Wait(self._latest))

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
        """Milliseconds from this event to `end` on the device, as the timing model estimates."""
        first, last = self._latest, end._latest
        if not (self._timed and end._timed):
            problem = "Elapsed time needs two events that keep time"
            raise ELAPSED.error(problem, "Make both with enable_timing=True.")
        if not (first and last and first.seconds and last.seconds and first.stream is last.stream):
            raise ELAPSED.error("Elapsed time needs two events that have completed on one stream")
        return 1e3 * (last.seconds - first.seconds)
