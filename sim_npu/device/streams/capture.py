"""Recordings: tasks captured from a stream, with their buffers and host data frozen."""

import functools
import gc
import weakref
from collections.abc import Callable

from sim_npu import _shortcuts
from sim_npu.device.refusals import TOO_MANY, UNJOINED
from sim_npu.device.streams.queues import Capture, Group, Pool, Queue, Step, Wait, captured_stream
from sim_npu.device.streams.scheduler import Scheduler
from sim_npu.device.streams.stretches import in_stretches
from sim_npu.device.tasks.ordering import Strand
from sim_npu.device.tasks.task import Task
from sim_npu.verdict.callers import caller

_DEVICE_STREAMS = 2048


class Feed:
    """The end of a stream that takes tasks, and either runs or records them."""

    def __init__(self, scheduler: Scheduler, queue: Queue) -> None:
        self.scheduler, self.queue = scheduler, queue
        self.recording: Recording | None = None
        """What this stream is being captured into."""
        self.open_group: Group | None = None

    @property
    def id(self) -> int:
        return self.queue.id

    @property
    def defers(self) -> bool:
        """Whether tasks are recorded instead of run: during a capture or an update."""
        return bool(self.open_group or self.recording)

    def submit(self, task: Task) -> None:
        with self.scheduler.lock:
            self.scheduler.admit(task, self.queue, captured=self.recording is not None)
            if self.open_group:
                self.open_group.tasks.append(task)
            elif self.recording:
                self.recording.add(self, [Step(task)])
            else:
                self.scheduler.submit_one(self.queue, task)


def _check_streams_left(alive: "weakref.WeakSet[Recording]") -> None:
    if len(alive) >= _DEVICE_STREAMS:
        gc.collect()
    if len(alive) >= _DEVICE_STREAMS:
        raise TOO_MANY.error(
            f"Stream resources are insufficient (207008) for the capture at {caller()}: "
            f"{len(alive)} graphs are alive, each takes a stream, and the device has about "
            f"{_DEVICE_STREAMS}"
        )


class Recording(Capture):
    """What a capture recorded. A replay reads the same buffers as they are then."""

    def __init__(
        self,
        stream: Feed,
        alive: "weakref.WeakSet[Recording]",
        current: Callable[[], Feed],
        *,
        relaxed: bool,
    ) -> None:
        """`alive` are the device's other recordings, and `current` gives its current stream."""
        _check_streams_left(alive)
        super().__init__(stream.queue, relaxed=relaxed)
        self.pool = Pool()
        self._origin, self._alive, self._current, self._refusal = stream, alive, current, ""
        self._branches: dict[Feed, Strand] = {}
        self.seen: dict[Feed, dict[int, int]] = {stream: {}}
        """For each stream, the latest step of each branch that it is ordered after."""
        self._worked: dict[Feed, tuple[int, str]] = {}
        alive.add(self)

    def join(self, stream: Feed) -> None:
        """Captures another stream's work too. A replay runs all of it in the order queued."""
        if self.queues and stream.recording is None:
            stream.recording = self
            self.queues.append(stream.queue)
            self._branches[stream], self.seen[stream] = Strand(stream.id), {}

    def add(self, stream: Feed, steps: list[Step]) -> None:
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
        self.steps += [Step(Wait(x)) for x in self._branches.values()]  # A replay ends with them.
        for stream in self.seen:
            stream.recording = stream.open_group = None
        self.queues, self._branches, self.seen, self._worked = [], {}, {}, {}
        while self.at_end:
            self.at_end.pop()()
        if self._refusal:
            self.steps = []
            self._alive.discard(self)
            raise UNJOINED.error(self._refusal)

    def replay(self, stream: Feed | None = None) -> None:
        """Queues the tasks on `stream`, by default the current one, and returns at once."""
        if self.queues:
            raise captured_stream("replay its recording")
        if self._refusal:
            raise UNJOINED.error(self._refusal)
        stream = stream or self._current()
        if stream.recording:
            stream.recording.add(stream, self.steps)
        else:
            with stream.scheduler.lock:
                steps = self._stretches if _shortcuts.flat_replays else self.steps
                stream.scheduler.submit(stream.queue, steps, replayed=True)

    @functools.cached_property
    def _stretches(self) -> list[Step]:
        return in_stretches(self.steps)
