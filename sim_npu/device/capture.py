"""Recordings: tasks captured from a stream, with their buffers and host data frozen."""

import gc
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from sim_npu.device.allocator import Pool
from sim_npu.device.callers import caller
from sim_npu.device.ordering import Clock, Strand, advance
from sim_npu.device.scheduler import Step, captured_stream
from sim_npu.device.tasks import Task
from sim_npu.errors import Check, Finding

if TYPE_CHECKING:
    from sim_npu.device.stream import Stream

UNJOINED = Check(
    "capture.unjoined-stream",
    "warning",
    "A capture ends before it has waited for a stream that joined it. The device answers 107025.",
    "Call wait_stream(side) on the capturing stream before the capture ends.",
)
TOO_MANY = Check(
    "capture.too-many-graphs",
    "warning",
    "More graphs are alive than the device has streams, and each takes one.",
    "Capture fewer sizes or larger pieces, or delete graphs that are no longer replayed.",
)
_DEVICE_STREAMS = 2048


class _Join(Task):
    """A replay is over only when all its branches are."""

    kind, name = "event", "wait"

    def __init__(self, branch: Strand) -> None:
        self.branch = branch

    def run(self, clock: Clock) -> None:
        advance(clock, self.branch.clock)


class Recording:
    """What a capture recorded. A replay reads the same buffers as they are then."""

    def __init__(self, stream: "Stream") -> None:
        self.steps: list[Step] = []
        self.streams = [stream]
        """The streams that are still feeding it; none once the capture has ended."""
        self.pool = Pool()
        self.at_end: list[Callable[[], None]] = []
        self._origin = stream
        self._branches: dict[Stream, Strand] = {}
        self.seen: dict[Stream, dict[int, int]] = {stream: {}}
        """For each stream, the latest step of each branch that it is ordered after."""
        self._worked: dict[Stream, tuple[int, str]] = {}
        stream.current.recordings.add(self)

    def join(self, stream: "Stream") -> None:
        """Captures another stream's work too. A replay runs all of it in the order queued."""
        if self.streams and stream.recording is None:
            stream.recording = self
            self.streams.append(stream)
            self._branches[stream], self.seen[stream] = Strand(stream.id), {}

    def add(self, stream: "Stream", steps: list[Step]) -> None:
        branch = self._branches.get(stream)
        self.steps += [Step(task, own or branch) for task, own in steps]
        for task, _ in steps:
            if branch and task.kind != "event":
                self.seen[stream][stream.id] = len(self.steps)
                self._worked[stream] = len(self.steps), task.name or "a task group"

    def end(self) -> list[Finding]:
        found = [*self._unjoined(), *self._too_many()]
        self.steps += [Step(_Join(branch)) for branch in self._branches.values()]
        for stream in self.streams:
            stream.recording = stream.open_group = None
        self.streams, self._branches, self.seen, self._worked = [], {}, {}, {}
        while self.at_end:
            self.at_end.pop()()
        return found

    def _unjoined(self) -> Iterator[Finding]:
        for stream, (step, name) in self._worked.items():
            if self.seen[self._origin].get(stream.id, 0) < step:
                yield UNJOINED.finding(
                    f"The capture ends at {caller()} without having joined stream {stream.id}, "
                    f"which runs {name}. The device refuses this with 107025"
                )

    def _too_many(self) -> Iterator[Finding]:
        alive = self._origin.current.recordings
        if len(alive) == _DEVICE_STREAMS + 1:
            gc.collect()
        if len(alive) == _DEVICE_STREAMS + 1:
            yield TOO_MANY.finding(
                f"The capture at {caller()} makes {len(alive)} live graphs, each with a stream of "
                f"its own. The device runs out of that resource at about {_DEVICE_STREAMS}"
            )

    def replay(self, stream: "Stream | None" = None) -> None:
        """Queues the tasks on `stream`, by default the current one, and returns at once."""
        if self.streams:
            raise captured_stream("replay its recording")
        stream = stream or self._origin.current.get()
        if stream.recording:
            stream.recording.add(stream, self.steps)
        else:
            stream.scheduler.submit(stream.queue, self.steps, replayed=True)
