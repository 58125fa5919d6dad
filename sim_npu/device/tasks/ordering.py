"""What is known to happen before what, by vector clocks.

A clock counts lanes, not streams. A lane is a chain of tasks, each ordered after the one before,
and any stream that is ordered after its end may continue it. So clocks grow with how much runs at
once, and not with how many streams there have been.
"""

import itertools

Clock = dict[int, int]
"""For each lane, how many of its tasks are known to have finished."""
Epoch = tuple[int, int]
"""One run of a task: its lane, and its place in that."""

_LANES = 128
"""Past this the lane that has been idle longest counts as finished, which can only hide a race."""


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


class Timeline:
    def __init__(self) -> None:
        self.finished: Clock = {}
        """Everything that has run, with the lane that ran last at the end."""
        self.host: Clock = {}
        """What the host has waited for. It is replaced and never changed, so it can be kept."""
        self._lanes = itertools.count()

    def tick(self, strand: Strand) -> Epoch:
        """Counts a task that the strand is about to run."""
        clock, finished, lane = strand.clock, self.finished, strand.lane
        if clock.get(lane) != finished.get(lane, 0):
            ended = (each for each, count in finished.items() if clock.get(each) == count)
            lane = strand.lane = next(ended, next(self._lanes))
        clock[lane] = finished[lane] = finished.pop(lane, 0) + 1
        if len(finished) > _LANES:
            del finished[next(iter(finished))]
        if len(clock) > 2 * _LANES:
            for forgotten in clock.keys() - finished.keys():
                del clock[forgotten]
        return lane, clock[lane]

    def precedes(self, epoch: Epoch, *clocks: Clock) -> bool:
        """Whether any of these clocks knows that the task has finished."""
        lane, count = epoch
        for clock in clocks:
            if count <= clock.get(lane, 0):
                return True
        return lane not in self.finished

    def waited_for(self, clock: Clock) -> None:
        host = self.host
        self.host = {
            lane: max(host.get(lane, 0), clock.get(lane, 0))
            for lane in self.finished
            if lane in host or lane in clock
        }
