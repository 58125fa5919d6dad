"""Runs the tasks of all of a device's streams, one at a time and always in the same order."""

import collections
import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from sim_npu._forks import freed_in_child
from sim_npu.device.activity import Observers
from sim_npu.device.races import find_races, note_uses
from sim_npu.device.refusals import BLOCKING_COPY, CAPTURING
from sim_npu.device.sanitizer import Sanitizer
from sim_npu.device.tasks import Clock, Task, advance
from sim_npu.errors import Check, LaunchError, SanitizerError
from sim_npu.tensor import Buffer

HANG = Check(
    "stream.hang",
    "error",
    "The host waits for a stream that waits for an event that nobody records.",
    "Record it first: after a replay, update each task group and record its event.",
)


class Group(Task):
    """Captured tasks that can be replaced. A replay looks inside only when it gets there."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []


class _Entry(NamedTuple):
    task: Task
    after: Clock
    """What the host had waited for when it queued the task."""
    replayed: bool


class Queue:
    """The state of one stream."""

    def __init__(self, id: int) -> None:
        self.id = id
        self.entries: collections.deque[_Entry] = collections.deque()
        self.clock: Clock = {id: 0}


class Scheduler:
    hang_seconds = 5.0
    """How long a blocked host gives other threads to record an event, without any progress."""

    def __init__(self, sanitizer: Sanitizer, observers: Observers) -> None:
        self.sanitizer, self.observers = sanitizer, observers
        self.lock = freed_in_child(threading.Condition(threading.RLock()))
        self.capturing: dict[Queue, int | None] = {}
        """The streams being captured, each with the thread that may make no blocking copy."""
        self._ids = itertools.count()
        self._busy: set[Queue] = set()
        self._finished: Clock = {}
        self._host: Clock = {}
        self._queues: weakref.WeakValueDictionary[int, Queue] = weakref.WeakValueDictionary()
        self._in_flight: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._draining = False
        self._running = 0
        _schedulers.add(self)

    def new_queue(self) -> Queue:
        queue = Queue(next(self._ids))
        self._queues[queue.id] = queue
        return queue

    def submit(self, queue: Queue, tasks: Iterable[Task], *, replayed: bool = False) -> None:
        """Queues the tasks, and runs everything that can run."""
        with self.lock:
            after = dict(self._host)
            queue.entries.extend(_Entry(task, after, replayed) for task in tasks)
            self._busy.add(queue)
            if not self._draining:
                self._drain()

    def _drain(self) -> None:
        """A task that fails is skipped, and the first failure is raised when no more can run."""
        failures: list[Exception] = []
        self._draining = True
        try:
            while queue := self._next_queue():
                try:
                    self._run(queue, queue.entries.popleft())
                except Exception as failure:
                    failures.append(failure)
        finally:
            self._draining = False
            self.lock.notify_all()
        if failures:
            try:
                raise failures[0]
            finally:
                failures.clear()  # Or the traceback and this frame would keep each other alive.

    def _next_queue(self) -> Queue | None:
        self._busy = {queue for queue in self._busy if queue.entries}
        ready = [queue for queue in self._busy if queue.entries[0].task.ready()]
        return min(ready, key=lambda queue: queue.id, default=None)

    def _run(self, queue: Queue, entry: _Entry) -> None:
        task, clock = entry.task, queue.clock
        if isinstance(task, Group):
            queue.entries.extendleft(entry._replace(task=each) for each in reversed(task.tasks))
            return
        advance(clock, entry.after)
        self._running = queue.id
        self._finished[queue.id] = clock[queue.id] = clock[queue.id] + 1
        with self.observers.watching(task.kind, task.title, queue.id, task, replay=entry.replayed):
            if task.learns_uses:
                task.run(clock)
            stale = task.stale() if entry.replayed else ()
            races = find_races(task, queue.id, clock) if len(self._finished) > 1 else ()
            self.sanitizer.report([*stale, *races])
            if not task.learns_uses:
                task.run(clock)
        note_uses(task, queue.id, clock)
        self._in_flight.update(task.writes)

    def run_inside(self, task: Task) -> None:
        """Runs a part of the task that is running, such as a graph's node, for observers to see."""
        with self.observers.watching(task.kind, task.title, self._running, task, nested=True):
            task.run({})

    def wait(self, name: str, done: Callable[[], bool], clock: Callable[[], Clock]) -> None:
        """Blocks the host until `done`. What `clock` then holds precedes all later work."""
        with self.lock, self.observers.watching("sync", name):
            self._block_until(done)
            advance(self._host, clock())
            for buffer in list(self._in_flight):
                buffer.wait()
            self._in_flight.clear()

    def wait_for_all(self) -> None:
        if self.capturing:
            raise captured_stream("synchronize the device")
        self.wait("device", lambda: not self._busy, lambda: self._finished)

    def _block_until(self, done: Callable[[], bool]) -> None:
        if self._busy and not self._draining:
            self._drain()  # An interrupt can have left work that is ready to run.
        while not done():
            if threading.active_count() == 1 or not self.lock.wait(self.hang_seconds):
                blocked = ", ".join(str(id) for id in sorted(queue.id for queue in self._busy))
                problem = (
                    f"The host waits for stream {blocked}, which waits for an event that nobody "
                    "records, so the device would hang"
                )
                raise SanitizerError([HANG.finding(problem)])

    @contextlib.contextmanager
    def blocking_copy(self, name: str, nbytes: int, *buffers: Buffer | None) -> Iterator[None]:
        """A copy that the host makes itself, once the queued work on these buffers is done."""
        with self.lock:
            if threading.get_ident() in self.capturing.values():
                raise BLOCKING_COPY.error(
                    f"A blocking copy ({name}) is forbidden while a stream is being captured"
                )
            roots = [buffer.root for buffer in buffers if buffer is not None]
            with self.observers.watching("copy", name, bytes=nbytes):
                if self._busy and not self._draining:
                    self._block_until(lambda: not self._queued_writes(roots))
                for root in roots:
                    self.sanitizer.report(root.misuse(name))
                    for stream, wrote, *_ in root.uses:
                        if wrote:  # What a stream that is gone had waited for is not known.
                            queue = self._queues.get(stream)
                            if queue or self._host.get(stream, 0) < self._finished.get(stream, 0):
                                advance(self._host, queue.clock if queue else self._finished)
                yield

    def _queued_writes(self, roots: list[Buffer]) -> bool:
        tasks = [entry.task for queue in self._busy for entry in queue.entries]
        tasks += [each for task in tasks if isinstance(task, Group) for each in task.tasks]
        return any(buffer.root in roots for task in tasks for buffer in task.writes)


_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()
_paused = threading.local()
_PAUSE_SECONDS = 30


def _pause() -> None:
    """Lets other threads' tasks end before a fork, so that the child inherits none half done."""
    _paused.locks = [e.lock for e in list(_schedulers) if e.lock.acquire(timeout=_PAUSE_SECONDS)]


def _resume() -> None:
    for lock in _paused.locks:
        lock.release()


def _resume_in_child() -> None:
    for scheduler in _schedulers:
        if scheduler.lock not in _paused.locks:  # The thread that was stuck in a task is gone.
            scheduler._draining = False
    _resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume_in_child)


def captured_stream(action: str) -> LaunchError:
    return CAPTURING.error(f"Cannot {action} while a stream is being captured")
