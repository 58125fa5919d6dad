"""Where tasks wait: in a stream's queue, or in a capture until it is replayed."""

import collections
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from sim_npu.device.refusals import BLOCKING_COPY, CAPTURING
from sim_npu.device.tasks.ordering import Clock, Run, Strand, advance
from sim_npu.device.tasks.task import REACH, READS, WRITE, Task
from sim_npu.errors import Check, Finding, LaunchError
from sim_npu.tensor import Buffer
from sim_npu.verdict.callers import caller

CAPTURED_READ = Check(
    "capture.host-read",
    "error",
    "During a capture the host reads a tensor that captured work writes, and that has not run.",
    "A graph cannot branch on its own results. Use torch.where, or read them after the replay.",
)


class Bundle(Task):
    """Captured tasks that wait in a queue as one. A replay looks inside only when it gets there."""

    stands_alone = True
    tasks: list[Task]


class Group(Bundle):
    """Its tasks can be replaced."""

    def __init__(self) -> None:
        self.tasks = []
        self.last_run: Run | None = None


class Wait(Task):
    """Holds its stream back until `source` has a clock, and then knows what that knows."""

    kind, title, stands_alone = "event", "wait", True

    def __init__(self, source: Any, *, uses_up: bool = False) -> None:
        self._source, self._uses_up = source, uses_up

    def ready(self) -> bool:
        return self._source.clock is not None

    def run(self, clock: Clock) -> None:
        advance(clock, self._source.clock)
        if self._uses_up:
            self._source.clock = None


class Step(NamedTuple):
    task: Task
    branch: Strand | None = None
    """Set if it was captured on a stream that had joined another's capture."""


class Entry(NamedTuple):
    task: Task
    branch: Strand | None
    after: Clock
    """What the host had waited for when it queued the task."""
    queued_at: int
    replayed: bool
    group: Group | None = None


class Pool:
    """The memory of one stream, or of the graphs that share it. It is kept from other work."""

    def __init__(self, *, of_graphs: bool = True) -> None:
        self.of_graphs = of_graphs
        self.arenas: dict[Any, Any] = {}


def _user(tasks: Iterable[Task], root: Buffer, roles: int) -> Task | None:
    for outer in tasks:
        for task in outer.tasks if isinstance(outer, Bundle) else (outer,):
            if any(each.root is root and each.role & roles for each in task.operands):
                return task
    return None


class Queue(Strand):
    """The state of one stream."""

    def __init__(self, id: int, memory: Any, device_clock: Clock) -> None:
        super().__init__(id)
        self.memory, self.device_clock = memory, device_clock
        """Its device's memory, and what a wait for that device would add to the host's clock."""
        self.entries: collections.deque[Entry] = collections.deque()

    def user(self, root: Buffer, roles: int = READS | WRITE | REACH) -> Task | None:
        """A task that is still queued and has this allocation in one of these roles."""
        return _user((entry.task for entry in self.entries), root, roles)


class Capture:
    """A recording, as far as it concerns the host's other work."""

    def __init__(self, queue: Queue, *, relaxed: bool) -> None:
        self.steps: list[Step] = []
        self.queues = [queue]
        """Of the streams that are still feeding it; none once the capture has ended."""
        self.relaxed = relaxed
        """Whether blocking copies are allowed meanwhile."""
        self.thread: int | None = threading.get_ident()
        """The thread that may otherwise make none, or `None` if no thread may."""
        self.at_end: list[Callable[[], None]] = []

    def meet_copy(self, copy: Task, behind: Queue | None) -> list[Finding]:
        """For a blocking one. A backward pass is captured from another thread."""
        bound = self.thread in (None, threading.get_ident()) or behind in self.queues
        if bound and not self.relaxed:
            raise BLOCKING_COPY.error(
                f"A blocking copy ({copy.name}) is forbidden while a stream is being captured"
            )
        tasks = [step.task for step in self.steps]
        writers = (_user(tasks, x.root, WRITE | REACH) for x in copy.operands if x.role & READS)
        problem = "The host reads at {} what {} will write only in a replay".format
        return [CAPTURED_READ.finding(problem(copy.place, task.name)) for task in writers if task]


def captured_stream(action: str) -> LaunchError:
    return CAPTURING.error(f"Cannot {action} at {caller()} while a stream is being captured")
