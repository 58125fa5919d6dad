"""Streams: queues of tasks that run in order, or are captured to be replayed."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

from sim_npu.device.refusals import NOT_CAPTURING, UPDATE
from sim_npu.device.streams.capture import Feed, Recording
from sim_npu.device.streams.events import Event
from sim_npu.device.streams.queues import Group, Pool, Step, captured_stream
from sim_npu.device.streams.scheduler import Scheduler
from sim_npu.device.tasks.ordering import Clock
from sim_npu.errors import Check, Finding, LaunchError
from sim_npu.verdict.callers import caller

OVERTAKEN = Check(
    "capture.update-overtakes-replay",
    "error",
    "A task group is updated while its last replay may not have reached it. That replay can run "
    "the new arguments, or a record of its event can be lost so that the device hangs.",
    "Make the updating stream wait for the replaying one before the next replay is queued.",
)


class _Entered(threading.local):
    def __init__(self, default: "Stream") -> None:
        self.stack = [default]


class CurrentStream:
    """Which stream each thread launches on when it names none."""

    def __init__(self, scheduler: Scheduler, memory: Any) -> None:
        self.memory = memory
        self.clock: Clock = {}
        self.by_id: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
        self.default = Stream(scheduler, self)
        self.redirect: Callable[[Stream], Stream] | None = None
        """A front end's say in the choice."""
        self.recordings: weakref.WeakSet[Recording] = weakref.WeakSet()
        self._local = _Entered(self.default)

    @property
    def stack(self) -> list["Stream"]:
        return self._local.stack

    def get(self) -> "Stream":
        own = self._local.stack[-1]
        return self.redirect(own) if self.redirect else own


class Stream(Feed):
    """Made by `Device.stream()`. Inside `with stream:` it is the thread's current stream.

    It runs a task at once, unless it is capturing or waits for an event.
    """

    def __init__(self, scheduler: Scheduler, current: CurrentStream) -> None:
        super().__init__(scheduler, scheduler.new_queue(current.memory, current.clock))
        self.current, self.pool = current, Pool(of_graphs=False)
        current.by_id[self.id] = self
        self._updating: Group | None = None

    def __repr__(self) -> str:
        return f"Stream({self.id})"

    def __enter__(self) -> Self:
        self.current.stack.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.current.stack.pop()

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, other: "Stream") -> None:
        """Orders later work on this stream after what `other` has queued so far."""
        event = Event._untimed()
        event.record(other)
        event.wait(self)

    def synchronize(self) -> None:
        if self.recording:
            raise captured_stream(f"synchronize stream {self.id}")
        queue = self.queue
        self.scheduler.wait(f"stream {self.id}", lambda: not queue.entries, lambda: queue.clock)

    @contextlib.contextmanager
    def capture(self, *, relaxed: bool = False) -> Iterator[Recording]:
        """Makes this the current stream, and records its work instead of running it."""
        recording = self.begin_capture(relaxed=relaxed)
        try:
            with self:
                yield recording
        except BaseException:
            with contextlib.suppress(LaunchError):  # The block had no chance to join its streams.
                self.end_capture()
            raise
        self.end_capture()

    def begin_capture(self, *, relaxed: bool = False) -> Recording:
        """Unless `relaxed`, this thread may make no blocking copy until the capture ends."""
        with self.scheduler.lock:
            if self.defers:
                raise captured_stream(f"begin another capture on stream {self.id}")
            current = self.current
            self.recording = Recording(self, current.recordings, current.get, relaxed=relaxed)
            self.scheduler.capturing.append(self.recording)
            return self.recording

    def end_capture(self) -> Recording:
        with self.scheduler.lock:
            recording = self.recording
            if recording is None or recording.queues[0] is not self.queue:
                raise NOT_CAPTURING.error(f"No capture was begun on stream {self.id}")
            self.scheduler.capturing.remove(recording)
            recording.end()
            return recording

    @contextlib.contextmanager
    def group(self) -> Iterator[Group]:
        """During a capture, makes the block's tasks a group that `update` can replace."""
        group = self.begin_group()
        try:
            yield group
        finally:
            self.end_group()

    def begin_group(self) -> Group:
        if self.recording is None or self.open_group:
            raise NOT_CAPTURING.error(
                "A task group begins on a capturing stream, outside any other",
                "Begin a capture, or end the open group.",
            )
        self.open_group = Group()
        self.recording.add(self, [Step(self.open_group)])
        return self.open_group

    def end_group(self) -> Group:
        if self.recording is None or self.open_group is None:
            raise NOT_CAPTURING.error(f"No task group was begun on stream {self.id}")
        group, self.open_group = self.open_group, None
        return group

    @contextlib.contextmanager
    def update(self, group: Group) -> Iterator[None]:
        """The block's launches do not run: they replace the group's, in replays not yet there."""
        self.begin_update(group)
        try:
            with self:
                yield
        except BaseException:
            self.open_group = self._updating = None
            raise
        self.end_update()

    def begin_update(self, group: Group) -> None:
        if self.recording:
            raise captured_stream(f"update a task group on stream {self.id}")
        self._updating, self.open_group = group, Group()

    def end_update(self) -> None:
        old, new = self._updating, self.open_group
        if old is None or new is None:
            raise NOT_CAPTURING.error(f"No update was begun on stream {self.id}")
        self._updating = self.open_group = None
        before, after = ([task.title for task in group.tasks] for group in (old, new))
        if before != after:
            raise UPDATE.error(
                f"An update must repeat the group's launches: expected {before}, got {after}"
            )
        with self.scheduler.lock:
            self.scheduler.sanitizer.report(self._overtaken(old))
            for replaced, task in zip(old.tasks, new.tasks, strict=True):
                task.moment = replaced.moment
            old.tasks = new.tasks

    def _overtaken(self, group: Group) -> Iterator[Finding]:
        """While this stream is held back, what it will have waited for is not known."""
        run, timeline = group.last_run, self.scheduler.timeline
        known = self.queue.clock, timeline.host
        if run and not self.queue.entries and not timeline.precedes(run.epoch, *known):
            yield OVERTAKEN.finding(
                f"The update at {caller()} on stream {self.id} replaces {run}, with nothing to "
                "order it after the last replay"
            )
