"""Recordings: tasks captured from a stream, with their buffers and host data frozen."""

import gc
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from sim_npu.device.memory.allocator import Pool
from sim_npu.device.refusals import TOO_MANY, UNJOINED
from sim_npu.device.streams.scheduler import Step, captured_stream
from sim_npu.device.tasks.ordering import Clock, Strand, advance
from sim_npu.device.tasks.task import Task
from sim_npu.verdict.callers import caller

if TYPE_CHECKING:
    from sim_npu.device.streams.stream import Stream

_DEVICE_STREAMS = 2048


class _Join(Task):
    """A replay is over only when all its branches are."""

    kind, name = "event", "wait"

    def __init__(self, branch: Strand) -> None:
        self.branch = branch

    def run(self, clock: Clock) -> None:
        advance(clock, self.branch.clock)


def _check_streams_left(stream: "Stream") -> None:
    alive = stream.current.recordings
    if len(alive) >= _DEVICE_STREAMS:
        gc.collect()
    if len(alive) >= _DEVICE_STREAMS:
        raise TOO_MANY.error(
            f"Stream resources are insufficient (207008) for the capture at {caller()}: "
            f"{len(alive)} graphs are alive, each takes a stream, and the device has about "
            f"{_DEVICE_STREAMS}"
        )


class Recording:
    """What a capture recorded. A replay reads the same buffers as they are then."""

    def __init__(self, stream: "Stream") -> None:
        _check_streams_left(stream)
        self.steps: list[Step] = []
        self.streams = [stream]
        """The streams that are still feeding it; none once the capture has ended."""
        self.pool = Pool()
        self.at_end: list[Callable[[], None]] = []
        self.relaxed = False
        """Whether blocking copies are allowed meanwhile."""
        self.thread: int | None = threading.get_ident()
        """The thread that may otherwise make none, or `None` if no thread may."""
        self._origin, self._refusal = stream, ""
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

    def end(self) -> None:
        """The streams are free again even if it is refused."""
        for stream, (step, name) in self._worked.items():
            if self.seen[self._origin].get(stream.id, 0) < step:
                self._refusal = (
                    f"The capture that ends at {caller()} has not joined stream {stream.id}, "
                    f"which runs {name} (107025)"
                )
        self.steps += [Step(_Join(branch)) for branch in self._branches.values()]
        for stream in self.streams:
            stream.recording = stream.open_group = None
        self.streams, self._branches, self.seen, self._worked = [], {}, {}, {}
        while self.at_end:
            self.at_end.pop()()
        if self._refusal:
            self.steps = []
            self._origin.current.recordings.discard(self)
            raise UNJOINED.error(self._refusal)

    def replay(self, stream: "Stream | None" = None) -> None:
        """Queues the tasks on `stream`, by default the current one, and returns at once."""
        if self.streams:
            raise captured_stream("replay its recording")
        if self._refusal:
            raise UNJOINED.error(self._refusal)
        stream = stream or self._origin.current.get()
        if stream.recording:
            stream.recording.add(stream, self.steps)
        else:
            stream.scheduler.submit(stream.queue, self.steps, replayed=True)
