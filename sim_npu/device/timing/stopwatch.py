"""When each task would start and end on the device, by estimates and by what it waits for."""

import collections
import functools

from sim_npu.device.chips import Chip
from sim_npu.device.tasks.ordering import Clock, Run
from sim_npu.device.tasks.task import Demand
from sim_npu.device.timing import model as timing

HOST_SECONDS = 35e-6
"""What the host takes to queue a launch or a replay. Published figures are 30 to 40 µs."""
_REMEMBERED = 4096


class Stopwatch:
    """A trace has one, and timed events share one. Times are seconds from when it was made."""

    def __init__(self, chip: Chip) -> None:
        self.estimate = functools.partial(timing.current().estimate, chip)
        self._ends: dict[int, tuple[int, collections.deque[float]]] = {}
        """For each lane, the count of its last task, and when the latest ones ended."""
        self._submission, self._queued, self._host = 0, 0.0, 0.0

    def _reached(self, clock: Clock) -> float:
        """When all that the clock knows of has ended."""
        latest = 0.0
        for lane, count in clock.items():
            last, ends = self._ends.get(lane, (0, ()))
            if (behind := max(last - count, 0)) < len(ends):
                latest = max(latest, ends[-1 - behind])
        return latest

    def read(self, run: Run) -> float:
        """When the host has queued this task, and all that it waits for has ended."""
        if run.submission > self._submission:
            self._submission = run.submission
            self._queued = self._host = self._host + HOST_SECONDS
        return max(self._reached(run.strand.clock), self._queued)

    def ran(self, demand: Demand, run: Run) -> tuple[float, float, float]:
        """Returns the task's start and length, and how long its stream waited for the host."""
        start, seconds = self.read(run), self.estimate(demand).seconds
        idle, (lane, count) = start - self._reached(run.strand.clock), run.epoch
        ends = self._ends.pop(lane, (0, collections.deque(maxlen=_REMEMBERED)))[1]
        ends.append(start + seconds)
        self._ends[lane] = count, ends
        if len(self._ends) > _REMEMBERED:
            del self._ends[next(iter(self._ends))]
        return start, seconds, idle

    def marked(self, clock: Clock) -> float:
        """When a stream with this clock would reach a mark that the host gave it now."""
        return max(self._host, self._reached(clock))

    def blocked(self, waited_for: Clock, copied: int = 0) -> tuple[float, float]:
        """The host waits, then copies so many bytes. Returns the start and length of the wait."""
        start, end = self._host, max(self._host, self._reached(waited_for))
        self._host = end + (copied and self.estimate(Demand(bytes=copied)).seconds)
        return start, end - start
