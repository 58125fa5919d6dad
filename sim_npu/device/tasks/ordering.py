"""What is known to happen before what, by vector clocks.

A clock counts lanes, not streams. A lane is a chain of tasks, each ordered after the one before,
and any stream that is ordered after its end may continue it. So clocks grow with how much runs at
once, and not with how many streams there have been.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

Clock = dict[int, int]
"""For each lane, how many of its tasks are known to have finished."""
Epoch = tuple[int, int]
"""One run of a task: its lane, and its place in that."""
NEVER: Epoch = -1, 0
"""That of what no stream counts, since nothing later can race with it, such as an event."""

_FEW_LANES = 8
"""So many are kept even when they have ended, since streams will continue them."""
_lanes = itertools.count()
"""Shared, since PyTorch's tensors bring their uses along to a device that replaces theirs."""
moments = itertools.count(1)
"""Puts in order what the host does for later: capturing a task, and taking or dropping a tensor."""


def advance(clock: Clock, to: Clock) -> None:
    for lane, count in to.items():
        if count > clock.get(lane, 0):
            clock[lane] = count


class Strand:
    """What a stream knows. A replay has one more for each stream that joined its capture."""

    def __init__(self, id: int) -> None:
        self.id = id
        self.clock: Clock = {}
        self.lane = -1
        self.host: Clock | None = None
        """The last of the host's clocks that it has taken in."""


@dataclass(slots=True, eq=False)
class Run:
    """One run of a task. It outlives the task, and so holds none of its buffers."""

    title: str
    place: str
    epoch: Epoch
    strand: Strand
    queue: Strand
    """The stream that ran it. That is not `strand` on a side branch of a replay."""
    host_result: Callable[[], object] | None
    submission: int
    era: int = 0

    def __str__(self) -> str:
        return f"{self.title}{self.place and ' at '}{self.place} on stream {self.strand.id}"


class Timeline:
    def __init__(self) -> None:
        self.finished: Clock = {}
        """Everything that has run. A lane is left out once it can race with nothing."""
        self.host: Clock = {}
        """What the host has waited for. It is replaced and never changed, so it can be kept."""
        self.past: Clock = {}
        """What precedes every task that is yet to run, even one that is being held back."""
        self.era = 0
        """Counts events and waits. No other stream can tell two tasks of one lane and era apart."""

    def learn(self, strand: Strand, host: Clock) -> None:
        advance(strand.clock, host)
        strand.host = host
        for lane in strand.clock.keys() - self.finished.keys():
            del strand.clock[lane]

    def tick(self, strand: Strand) -> Epoch:
        """Counts a task that the strand is about to run."""
        clock, finished, lane = strand.clock, self.finished, strand.lane
        if lane not in finished or clock[lane] != finished[lane]:
            ended = (each for each, count in clock.items() if finished.get(each) == count)
            lane = strand.lane = next(ended, next(_lanes))
            finished.setdefault(lane, 0)
        clock[lane] = finished[lane] = finished[lane] + 1
        return lane, clock[lane]

    def precedes(self, epoch: Epoch, *clocks: Clock) -> bool:
        """Whether any of these clocks knows that the task has finished."""
        lane, count = epoch
        for clock in clocks:
            if lane in clock and count <= clock[lane]:
                return True
        return lane not in self.finished

    def waited_for(self, clock: Clock, *, idle: bool = True) -> None:
        """The device is `idle` if no task is being held back."""
        if len(self.finished) > _FEW_LANES:
            for lane, _ in self.past.items() & self.finished.items():
                del self.finished[lane]
        self.era += 1
        host = self.host.copy()
        advance(host, clock)
        self.host = {lane: count for lane, count in host.items() if lane in self.finished}
        if idle:
            self.past = self.host
