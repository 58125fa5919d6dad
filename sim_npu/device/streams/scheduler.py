"""Runs the tasks of all of a device's streams, one at a time and always in the same order."""

import collections
import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from sim_npu._forks import freed_in_child, use_device
from sim_npu.device.chips import Chip
from sim_npu.device.refusals import BLOCKING_COPY, CAPTURING
from sim_npu.device.sanitizer.lifetime import (
    find_absorbed,
    find_stale_copy,
    find_stale_memory,
    spoiled_input,
)
from sim_npu.device.sanitizer.races import Run, find_races, note_uses
from sim_npu.device.sanitizer.reports import Sanitizer
from sim_npu.device.tasks.activity import Observers
from sim_npu.device.tasks.ordering import Clock, Epoch, Strand, Timeline, advance
from sim_npu.device.tasks.task import Access, Task
from sim_npu.device.timing.stopwatch import Stopwatch
from sim_npu.errors import Check, Finding, LaunchError
from sim_npu.kernels.core.threads import is_alone
from sim_npu.tensor import Buffer
from sim_npu.verdict.callers import caller, on_behalf_of

if TYPE_CHECKING:
    from sim_npu.device.streams.capture import Recording

CAPTURED_READ = Check(
    "capture.host-read",
    "error",
    "During a capture the host reads a tensor that captured work writes, and that has not run.",
    "A graph cannot branch on its own results. Use torch.where, or read them after the replay.",
)
HANG = Check(
    "stream.hang",
    "error",
    "The host waits for a stream that waits for an event that nobody records.",
    "Record it first: after a replay, update each task group and record its event.",
)

Action = Callable[[], Iterable[Finding]]


class Group(Task):
    """Captured tasks that can be replaced. A replay looks inside only when it gets there."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.last_run: Run | None = None


class Step(NamedTuple):
    task: Task
    branch: Strand | None = None
    """Set if it was captured on a stream that had joined another's capture."""


class _Entry(NamedTuple):
    task: Task
    branch: Strand | None
    after: Clock
    """What the host had waited for when it queued the task."""
    queued_at: int
    replayed: bool
    group: Group | None = None


class Queue(Strand):
    """The state of one stream."""

    def __init__(self, id: int) -> None:
        super().__init__(id)
        self.entries: collections.deque[_Entry] = collections.deque()

    def uses(self, root: Buffer, *, reads: bool) -> bool:
        """Whether a task that is still queued writes this allocation, or `reads` it."""
        return touches((entry.task for entry in self.entries), root, reads=reads) is not None


def touches(tasks: Iterable[Task], root: Buffer, *, reads: bool) -> Task | None:
    for outer in tasks:
        for task in outer.tasks if isinstance(outer, Group) else (outer,):
            if any(each.root is root for each in (*task.writes, *(task.reads if reads else ()))):
                return task
    return None


class Scheduler:
    hang_seconds = 5.0
    """How long a blocked host gives other threads to record an event, without any progress."""

    def __init__(self, sanitizer: Sanitizer, observers: Observers, chip: Chip) -> None:
        self.sanitizer, self.observers, self.chip = sanitizer, observers, chip
        self.lock = freed_in_child(threading.Condition(threading.RLock()))
        self.capturing: list[Recording] = []
        self.timeline = Timeline()
        self.submissions = 0
        self.unawaited: dict[Action, Epoch] = {}
        """What to do when the host has waited for each of these runs, oldest first."""
        self.running: Run
        """The task that is running, or ran last."""
        self._stopwatch: Callable[[], Stopwatch | None] = lambda: None
        self._parts: list[Access] = []
        """What the parts of the running task have used, if it has any."""
        self._ids = itertools.count()
        self._busy: set[Queue] = set()
        self._in_flight: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._draining = False

    def new_queue(self) -> Queue:
        return Queue(next(self._ids))

    def stopwatch(self) -> Stopwatch:
        """It runs for as long as anybody holds it."""
        with self.lock:
            stopwatch = self._stopwatch() or Stopwatch(self.chip)
            self._stopwatch = weakref.ref(stopwatch)
            return stopwatch

    def has_queued(self, root: Buffer) -> bool:
        with self.lock:
            return any(queue.uses(root, reads=True) for queue in self._busy)

    def submit(self, queue: Queue, steps: Iterable[Step], *, replayed: bool = False) -> None:
        """Queues the tasks, and runs everything that can run."""
        use_device()
        with self.lock:
            self.submissions += 1
            when = self.timeline.host, self.submissions, replayed
            queue.entries.extend(_Entry(task, branch, *when) for task, branch in steps)
            self._busy.add(queue)
            if not self._draining:
                self._drain()

    def submit_one(self, queue: Queue, task: Task) -> None:
        """With the lock held. On an idle device, as it nearly always is, nothing is queued."""
        use_device()
        if self._busy or self._draining or not task.ready():
            return self.submit(queue, [Step(task)])
        self.submissions += 1
        self._draining = True
        try:
            self._run(queue, _Entry(task, None, self.timeline.host, self.submissions, False))
        finally:
            self._draining = False
            self.lock.notify_all()
            if self._busy:  # The task has queued others.
                self._drain()

    def _drain(self) -> None:
        """A task that fails is skipped, and the first failure is raised when no more can run."""
        failures: list[Exception] = []
        self._draining = True
        try:
            while queue := self._next_queue():
                entry = queue.entries.popleft()
                try:
                    with on_behalf_of(entry.task.place):
                        self._run(queue, entry)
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
        task, strand = entry.task, entry.branch or queue
        if isinstance(task, Group):
            inside = (entry._replace(task=each, group=task) for each in reversed(task.tasks))
            return queue.entries.extendleft(inside)
        advance(strand.clock, entry.after)
        epoch = (-1, 0) if task.kind == "event" else self.timeline.tick(strand)
        run = self.running = Run(task.name, epoch, strand, queue, task.host_result, entry.queued_at)
        if entry.group:
            entry.group.last_run = run
        if self.observers:
            what = task.kind, task.title, queue.id, task, run
            with self.observers.watching(*what, replay=entry.replayed):
                self._run_checked(entry, run)
        else:
            self._run_checked(entry, run)
        for each in task.writes:
            if each.lands_late:
                self._in_flight.add(each)

    def _run_checked(self, entry: _Entry, run: Run) -> None:
        task, timeline, clock = entry.task, self.timeline, run.strand.clock
        checked = self.sanitizer.mode != "off"
        if task.kind != "event":
            self.sanitizer.count_launch()
        if task.learns_uses:
            task.run(clock)
        if checked and (found := self._stale(entry, run)):
            self.sanitizer.report(found)
        try:
            task.prepare()
        finally:
            parts, self._parts = self._parts, []
        racing = checked and len(timeline.finished) > 1
        if racing and (found := find_races(run, parts or task.accesses(), timeline, clock)):
            self.sanitizer.report(found)
        spoiled = checked and spoiled_input(task)
        if not task.learns_uses:
            task.run(clock)
        if checked:
            note_uses(parts or task.accesses(), run, timeline)
        if spoiled:
            self.sanitizer.report(find_absorbed(task, run, spoiled))
        if stopwatch := self._stopwatch():
            stopwatch.ran(task, run)

    def _stale(self, entry: _Entry, run: Run) -> list[Finding]:
        task, replayed = entry.task, entry.replayed
        found = list(task.stale()) if replayed else []
        found += find_stale_memory(task, run, self.timeline, entry.queued_at, replayed=replayed)
        return found

    def run_inside(self, task: Task) -> None:
        """Runs a part of the task that is being prepared, such as a graph's node."""
        with self.observers.watching(
            task.kind, task.title, self.running.queue.id, task, nested=True
        ):
            before = len(self._parts)
            task.prepare()
            if len(self._parts) == before:  # A graph's internal tensors have no owner.
                self._parts += [each for each in task.accesses() if each[0].root.owner]
            task.run({})

    def wait(self, name: str, done: Callable[[], bool], clock: Callable[[], Clock]) -> None:
        """Blocks the host until `done`. What `clock` then holds precedes all later work."""
        use_device()
        with self.lock, self.observers.watching("sync", name, order=self.timeline):
            self._block_until(done)
            for buffer in list(self._in_flight):
                buffer.wait()
            self._in_flight.clear()
            self._waited_for(clock())

    def _waited_for(self, clock: Clock) -> None:
        self.timeline.waited_for(clock)
        if stopwatch := self._stopwatch():
            stopwatch.blocked(self.timeline.host)
        self.settle(self.timeline.host)

    def settle(self, clock: Clock) -> None:
        """Does what is `unawaited` for the runs that the clock knows of."""
        if self.unawaited:
            runs = list(self.unawaited.items())
            self.complete(each for each, epoch in runs if self.timeline.precedes(epoch, clock))

    def complete(self, actions: Iterable[Action]) -> None:
        """Does all these, if they are still `unawaited`, and then raises what they found."""
        found: list[Finding] = []
        for action in actions:
            if self.unawaited.pop(action, None):
                found += action()
        self.sanitizer.report(found)

    def wait_for_all(self) -> None:
        if self.capturing:
            raise captured_stream("synchronize the device")
        self.wait("device", lambda: not self._busy, lambda: self.timeline.finished)

    def _block_until(self, done: Callable[[], bool]) -> None:
        if self._busy and not self._draining:
            self._drain()  # An interrupt can have left work that is ready to run.
        while not done():
            if is_alone() or not self.lock.wait(self.hang_seconds):
                blocked = ", ".join(str(id) for id in sorted(queue.id for queue in self._busy))
                problem = (
                    f"The host waits for stream {blocked}, which waits for an event that nobody "
                    "records, so the device would hang"
                )
                raise self.sanitizer.fatal(HANG.finding(problem))

    @contextlib.contextmanager
    def blocking_copy(
        self,
        name: str,
        nbytes: int,
        source: Buffer | None = None,
        target: Buffer | None = None,
        *,
        behind: Queue | None = None,
    ) -> Iterator[None]:
        """A copy that the host makes itself, once the queued work on these buffers is done.

        If it is `behind` a stream, it is ordered after that alone, and races with the others.
        """
        use_device()
        with self.lock:
            self.sanitizer.count_launch()
            if self.capturing and self._forbids_copies(behind):
                raise BLOCKING_COPY.error(
                    f"A blocking copy ({name}) is forbidden while a stream is being captured"
                )
            roots = [buffer.root for buffer in (source, target) if buffer is not None]
            with self.observers.watching("copy", name, order=self.timeline, bytes=nbytes):
                if self._busy and not self._draining:
                    self._block_until(lambda: not self._queued_writes(roots))
                if source and self.capturing:
                    self.sanitizer.report(self._captured_writes(source.root))
                if ordered := behind and not behind.entries:
                    self.sanitizer.report(self._copy_races(name, source, target, behind))
                if source and source.root.lease:
                    self.sanitizer.report(find_stale_copy(source, False, self.submissions + 1))
                if target and target.root.lease:
                    self.sanitizer.report(find_stale_copy(target, True, self.submissions + 1))
                for root in roots:
                    self.sanitizer.report(root.misuse(name))
                    uses = () if ordered else root.uses.values()
                    for writer in {use.run.queue: None for use in uses if use.wrote}:
                        self._waited_for(writer.clock)
                yield
                if stopwatch := self._stopwatch():
                    stopwatch.blocked(self.timeline.host, nbytes)

    def _forbids_copies(self, behind: Queue | None) -> bool:
        """A backward pass is captured from another thread."""
        return any(
            recording.thread in (None, threading.get_ident())
            or any(behind is each.queue for each in recording.streams)
            for recording in self.capturing
            if not recording.relaxed
        )

    def _queued_writes(self, roots: list[Buffer]) -> bool:
        return any(queue.uses(root, reads=False) for queue in self._busy for root in roots)

    def _captured_writes(self, root: Buffer) -> Iterator[Finding]:
        captured = (step.task for recording in self.capturing for step in recording.steps)
        if task := touches(captured, root, reads=False):
            problem = f"The host reads at {caller()} what {task.name} will write only in a replay"
            yield CAPTURED_READ.finding(problem)

    def _copy_races(
        self, name: str, source: Buffer | None, target: Buffer | None, behind: Queue
    ) -> list[Finding]:
        if behind.clock == self.timeline.finished:
            return []
        who = f"A blocking copy from {name} at {caller()}, behind stream {behind.id} only,"
        sides = [(side, writes, None) for side, writes in ((source, False), (target, True)) if side]
        return find_races(who, sides, self.timeline, self.timeline.host, behind.clock)


def captured_stream(action: str) -> LaunchError:
    return CAPTURING.error(f"Cannot {action} while a stream is being captured")
