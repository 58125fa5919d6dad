"""Runs the tasks of all of a host's streams, one at a time and always in the same order."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sim_npu._forks import freed_in_child, use_device
from sim_npu.device.chips import Chip
from sim_npu.device.sanitizer import operands as checks
from sim_npu.device.sanitizer import sleeping
from sim_npu.device.sanitizer.races import find_races, note_uses, pending
from sim_npu.device.sanitizer.reports import Sanitizer
from sim_npu.device.streams.queues import (
    Bundle,
    Capture,
    Entry,
    Group,
    Queue,
    Step,
    captured_stream,
)
from sim_npu.device.streams.stretches import Stretch
from sim_npu.device.tasks.ordering import (
    NEVER,
    Clock,
    Epoch,
    Run,
    Strand,
    Timeline,
    advance,
    moments,
)
from sim_npu.device.tasks.task import REACH, READS, WRITE, Operand, Task
from sim_npu.device.timing.stopwatch import Stopwatch
from sim_npu.errors import Check, Finding
from sim_npu.kernels.core.threads import is_alone
from sim_npu.tensor import Buffer
from sim_npu.verdict.callers import on_behalf_of

HANG = Check(
    "stream.hang",
    "error",
    "The host waits for a stream that waits for an event that nobody records.",
    "Record it first: after a replay, update each task group and record its event.",
)

Action = Callable[[], Iterable[Finding]]


class Scheduler:
    hang_seconds = 5.0
    """How long a blocked host gives other threads to record an event, without any progress."""

    def __init__(self, sanitizer: Sanitizer, chip: Chip) -> None:
        self.sanitizer, self.observers, self.chip = sanitizer, sanitizer.observers, chip
        self.lock = freed_in_child(threading.RLock())
        self.capturing: list[Capture] = []
        self.timeline = Timeline()
        self.submissions = 0
        self.unawaited: dict[Action, Epoch] = {}
        """What to do when the host has waited for each of these runs, oldest first."""
        self.running: Run
        """The task that is running, or ran last."""
        self._progress, self._blocked = threading.Condition(self.lock), 0
        self._stopwatch: weakref.ref[Stopwatch] | None = None
        self._parts: list[Operand] = []
        """What the parts of the running task have used, if it has any."""
        self._undo: list[Callable[[], None]] = []
        """Puts back the bytes of a pool that were hidden from the running task."""
        self._ids = itertools.count()
        self.busy: set[Queue] = set()
        """The streams that have tasks yet to run."""
        self.when_idle: set[Callable[[], None]] = set()
        self._in_flight: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self.draining = False

    def new_queue(self, memory: Any, device_clock: Clock) -> Queue:
        return Queue(next(self._ids), memory, device_clock)

    def stopwatch(self) -> Stopwatch:
        """It runs for as long as anybody holds it."""
        with self.lock:
            stopwatch = (self._stopwatch and self._stopwatch()) or Stopwatch(self.chip)
            self._stopwatch = weakref.ref(stopwatch)
            return stopwatch

    def is_mine(self) -> bool:
        """Whether this thread holds the lock."""
        return self.lock._is_owned()  # type: ignore[attr-defined]

    def has_queued(self, root: Buffer, roles: int = READS | WRITE | REACH) -> bool:
        with self.lock:
            return any(queue.user(root, roles) for queue in self.busy)

    # The four steps.

    def admit(self, task: Task, queue: Queue, *, captured: bool) -> None:
        """Refuses what the device would not take. Only a copy may join two devices."""
        for each in task.operands:
            if each.root.owner is not queue.memory and task.kind != "copy":
                self.sanitizer.report([*checks.find_foreign(task, queue.memory)])
                break
        if captured:
            task.refuse_capture()
        if captured or queue.entries:
            task.moment = next(moments)
            for each in task.operands:
                if (lease := each.root.lease) and not lease.opener:
                    lease.opener = task.moment

    def _perform(self, task: Task, run: Run, replayed: bool, cleared: bool = False) -> None:
        """If it is `cleared`, its stretch has found its operands alive and free of races."""
        sanitizer = self.sanitizer
        if task.kind != "event":
            sanitizer.count_launch()
        if replayed and (stale := task.stale()):
            sanitizer.report(stale)
        racing = sanitizer.checks and run.strand.clock != self.timeline.finished
        for each in task.operands:
            if each.root.shared:
                each.root.shared.fetch(each.buffer)
        try:
            marked = self._check(task, run, task.operands, replayed, racing, cleared)
            spoiled = marked and checks.spoiled_input(task.operands)
            try:
                task.prepare()
            finally:
                if parts := self._parts:
                    self._parts = []
            operands = parts or task.operands
            if racing and not cleared:
                sanitizer.report(find_races(run, operands, self.timeline))
            if woken := marked and sleeping.discarded(operands):
                sanitizer.report(sleeping.find_computed(run, woken))
            if learned := task.run(run.strand.clock):
                if self._check(task, run, learned, replayed, racing, False):
                    marked, spoiled = True, spoiled or checks.spoiled_input(learned)
                    sanitizer.report(sleeping.find_loaded(run, learned))
                if racing:
                    sanitizer.report(find_races(run, learned, self.timeline))
                operands = [*operands, *learned]
            if marked:
                task.pass_poison(operands)
        finally:
            while self._undo:
                self._undo.pop()()
        if sanitizer.checks and run.epoch is not NEVER:
            note_uses(operands, run, self.timeline)
        for each in operands:
            if each.root.shared:
                sanitizer.report(each.root.shared.used(each, run, self))
        if spoiled:
            sanitizer.report(checks.find_absorbed(run, operands, spoiled))
        if woken:
            sanitizer.report(sleeping.find_followed(run, woken, operands))

    def _check(
        self,
        task: Task,
        run: Run,
        operands: Sequence[Operand],
        replayed: bool,
        suspect: bool,
        cleared: bool,
    ) -> bool:
        """Checks lifetimes and indices, and returns whether any operand may have marks.

        Memory is `suspect` whenever the run is not ordered after all that has run.
        """
        marked = pooled = False
        for each in operands:
            root = each.root
            if lease := root.lease:
                if lease.suspect:
                    suspect, pooled = True, pooled or lease.in_pool
            elif root.freed_at:
                suspect = True
            elif root.lands_late and each.role & WRITE:
                self._in_flight.add(root)
            if root.shadow.may_hold:
                marked = True
        if suspect and not cleared and self.sanitizer.checks:
            self.sanitizer.report(checks.find_stale(run, operands, replayed=replayed))
        for each in operands if pooled else ():
            if not ((lease := each.root.lease) and lease.in_pool):
                continue
            if operands is task.operands:
                marked |= lease.before(each, task, run, replayed, self._undo)
            else:
                marked |= lease.after(each, task, run, replayed)
        if marked:
            self.sanitizer.report(checks.find_poisoned_indices(run, operands))
        return marked

    def run_inside(self, task: Task) -> None:
        """Runs a part of the task that is being prepared, such as a graph's node."""
        stream = self.running.queue.id
        with self.observers.watching(task.kind, task.title, stream, task, nested=True):
            before = len(self._parts)
            task.prepare()
            if len(self._parts) == before:  # A graph's internal tensors have no owner.
                self._parts += [each for each in task.operands if each.root.owner]
            task.run({})
            task.pass_poison(task.operands)

    # Streams.

    def submit(self, queue: Queue, steps: Iterable[Step], *, replayed: bool = False) -> None:
        """Queues the tasks, and runs everything that can run."""
        use_device()
        with self.lock:
            self.submissions += 1
            when = self.timeline.host, self.submissions, replayed
            queue.entries.extend(Entry(task, branch, *when) for task, branch in steps)
            self.busy.add(queue)
            if not self.draining:
                self._drain()
            for entry in reversed(queue.entries):
                if entry.queued_at != when[1]:
                    break
                if entry.task.kind == "copy":
                    entry.task.held_back(queue)

    def submit_one(self, queue: Queue, task: Task) -> None:
        """With the lock held. On an idle device, as it nearly always is, nothing is queued."""
        use_device()
        if self.busy or self.draining or not task.ready():
            return self.submit(queue, [Step(task)])
        self.submissions += 1
        self.draining = True
        try:
            self._run(queue, task, None, self.timeline.host, self.submissions)
        finally:
            self.draining = False
            if self.busy or self._blocked:  # The task has queued others, or a thread waits.
                self._drain()

    def _drain(self) -> None:
        """A task that fails is skipped, and the first failure is raised when no more can run."""
        failures: list[Exception] = []
        self.draining = True
        try:
            while queue := self._next_queue():
                entry = queue.entries.popleft()
                if not isinstance(bundle := entry.task, Bundle):
                    self._run_each(queue, [entry.task], entry, failures)
                elif isinstance(bundle, Stretch) and self._is_clear(bundle, queue, entry):
                    self._run_each(queue, bundle.tasks, entry, failures, cleared=True)
                else:
                    group = bundle if isinstance(bundle, Group) else None
                    inside = (entry._replace(task=x, group=group) for x in reversed(bundle.tasks))
                    queue.entries.extendleft(inside)
        finally:
            self.draining = False
            self._progress.notify_all()
            while self.when_idle and not self.busy:
                self.when_idle.pop()()
        if failures:
            try:
                raise failures[0]
            finally:
                failures.clear()  # Or the traceback and this frame would keep each other alive.

    def _is_clear(self, stretch: Stretch, queue: Queue, entry: Entry) -> bool:
        if (strand := entry.branch or queue).host is not entry.after:
            self.timeline.learn(strand, entry.after)
        return stretch.is_clear(strand.clock, self.timeline, entry.queued_at)

    def _run_each(
        self,
        queue: Queue,
        tasks: list[Task],
        entry: Entry,
        failures: list[Exception],
        *,
        cleared: bool = False,
    ) -> None:
        """Those that an interrupt keeps from running go back into the queue."""
        left, how = iter(tasks), (*entry[1:], cleared)
        try:
            with on_behalf_of(entry.task.place) as behalf:
                for task in left:
                    behalf.place = task.place
                    try:
                        self._run(queue, task, *how)
                    except Exception as failure:
                        failures.append(failure)
        finally:
            queue.entries.extendleft(entry._replace(task=task) for task in reversed([*left]))

    def _next_queue(self) -> Queue | None:
        self.busy = {queue for queue in self.busy if queue.entries}
        ready = [queue for queue in self.busy if queue.entries[0].task.ready()]
        return min(ready, key=lambda queue: queue.id, default=None)

    def _run(
        self,
        queue: Queue,
        task: Task,
        branch: Strand | None,
        after: Clock,
        queued_at: int,
        replayed: bool = False,
        group: Group | None = None,
        cleared: bool = False,
    ) -> None:
        strand, epoch = branch or queue, NEVER
        if strand.host is not after:
            self.timeline.learn(strand, after)
        if task.kind != "event":
            epoch = self.timeline.tick(strand)
            queue.device_clock[epoch[0]] = epoch[1]
        when = queued_at, self.timeline.era
        run = self.running = Run(
            task.title, task.place, epoch, strand, queue, task.host_result, *when
        )
        if group:
            group.last_run = run
        if self.observers.all:
            what = task.kind, task.title, queue.id, task, run
            with self.observers.watching(*what, replay=replayed):
                self._perform(task, run, replayed, cleared)
        else:
            self._perform(task, run, replayed, cleared)
        if task.kind == "event":
            self.timeline.era += 1
            advance(queue.device_clock, strand.clock)
        elif self._stopwatch and (stopwatch := self._stopwatch()):
            stopwatch.ran(task.demand(), run)

    # The host.

    def wait(self, name: str, done: Callable[[], bool], clock: Callable[[], Clock]) -> None:
        """Blocks the host until `done`. What `clock` then holds precedes all later work."""
        use_device()
        with self.lock, self.observers.watching("sync", name, order=self.timeline):
            self._block_until(done)
            while self._in_flight:
                self._in_flight.pop().wait()
            self._waited_for(clock())

    def wait_for_device(self, queue: Queue) -> None:
        """For every stream of this one's device."""
        if self.capturing:
            raise captured_stream("synchronize the device")

        def taken() -> Clock:
            clock = queue.device_clock.copy()
            queue.device_clock.clear()
            return clock

        self.wait("device", lambda: all(x.memory is not queue.memory for x in self.busy), taken)

    def _waited_for(self, clock: Clock) -> None:
        self.timeline.waited_for(clock, idle=not self.busy)
        if self._stopwatch and (stopwatch := self._stopwatch()):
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

    def _block_until(self, done: Callable[[], bool]) -> None:
        if self.busy and not self.draining:
            self._drain()  # An interrupt can have left work that is ready to run.
        self._blocked += 1
        try:
            while not done():
                if is_alone() or not self._progress.wait(self.hang_seconds):
                    blocked = ", ".join(str(id) for id in sorted(each.id for each in self.busy))
                    problem = (
                        f"The host waits for stream {blocked}, which waits for an event that "
                        "nobody records, so the device would hang"
                    )
                    raise self.sanitizer.fatal(HANG.finding(problem))
        finally:
            self._blocked -= 1

    def run_blocking(self, copy: Task, behind: Queue | None = None) -> None:
        """Runs a copy that the host makes itself.

        It waits for the stream that it is `behind`, and races with the others. Without one it
        waits for the streams that write its operands, and so meets no race.
        """
        use_device()
        with self.lock:
            for capture in self.capturing:
                self.sanitizer.report(capture.meet_copy(copy, behind))
            nbytes, timeline = copy.demand().bytes, self.timeline
            with self.observers.watching("copy", copy.title, order=timeline, bytes=nbytes):
                if behind:
                    self._block_until(lambda: not behind.entries)
                    self._waited_for(behind.clock)
                else:
                    self._await_writers([each.root for each in copy.operands])
                host = Strand(behind.id if behind else 0)
                host.clock = timeline.host if behind else timeline.finished
                title, now = f"A blocking copy from {copy.title}", self.submissions + 1
                self.running = Run(title, copy.place, NEVER, host, host, None, now)
                self._perform(copy, self.running, False)
                if self._stopwatch and (stopwatch := self._stopwatch()):
                    stopwatch.blocked(timeline.host, nbytes)

    def _await_writers(self, roots: list[Buffer]) -> None:
        if self.busy and not self.draining:
            self._block_until(lambda: not any(self.has_queued(x, WRITE | REACH) for x in roots))
        for root in roots:
            writes = pending(root.uses, self.timeline, self.timeline.host, writes=True)
            for writer in {use.run.queue: None for use in writes}:
                self._waited_for(writer.clock)
