"""When each task would start and end on the device, by estimates and by what it waits for."""

import collections

from sim_npu.device.tasks.ordering import Clock, Run

HOST_SECONDS = 35e-6
"""What the host takes to queue a launch or a replay. Published figures are 30 to 40 µs."""
_REMEMBERED = 4096


class Schedule:
    """Times are seconds from the start of a trace."""

    def __init__(self) -> None:
        self.host = 0.0
        self._ends: dict[int, tuple[int, collections.deque[float]]] = {}
        """For each lane, the count of its last task, and when the latest ones ended."""
        self._submission, self._queued = 0, 0.0

    def _reached(self, clock: Clock) -> float:
        """When all that the clock knows of has ended."""
        latest = 0.0
        for lane, count in clock.items():
            last, ends = self._ends.get(lane, (0, ()))
            if (behind := max(last - count, 0)) < len(ends):
                latest = max(latest, ends[-1 - behind])
        return latest

    def arrive(self, run: Run) -> tuple[float, float]:
        """When all that the task waits for has ended, and when the host has queued it."""
        if run.submission > self._submission:
            self._submission = run.submission
            self._queued = self.host = self.host + HOST_SECONDS
        return self._reached(run.strand.clock), self._queued

    def place(self, run: Run, seconds: float) -> tuple[float, float]:
        """Returns the task's start, and how long its stream stood waiting for the host."""
        (ready, queued), (lane, count) = self.arrive(run), run.epoch
        start = max(ready, queued)
        ends = self._ends.pop(lane, (0, collections.deque(maxlen=_REMEMBERED)))[1]
        ends.append(start + seconds)
        self._ends[lane] = count, ends
        if len(self._ends) > _REMEMBERED:
            del self._ends[next(iter(self._ends))]
        return start, start - ready

    def block(self, waited_for: Clock, seconds: float) -> tuple[float, float]:
        """The host waits, and then works so long. Returns the start and length of the wait."""
        start, end = self.host, max(self.host, self._reached(waited_for))
        self.host = end + seconds
        return start, end - start
