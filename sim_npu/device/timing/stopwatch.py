"""The device's estimated time, kept for as long as an event that may ask for it is alive."""

from sim_npu.device.chips import Chip
from sim_npu.device.tasks.ordering import Clock, Run
from sim_npu.device.tasks.task import Demand, Task
from sim_npu.device.timing import model as timing
from sim_npu.device.timing.schedule import Schedule


class Stopwatch:
    def __init__(self, chip: Chip) -> None:
        self._chip, self._timing, self._schedule = chip, timing.current(), Schedule()

    def _seconds(self, demand: Demand) -> float:
        return self._timing.estimate(self._chip, demand).seconds

    def ran(self, task: Task, run: Run) -> None:
        self._schedule.place(run, self._seconds(task.demand()))

    def blocked(self, waited_for: Clock, copied: int = 0) -> None:
        self._schedule.block(waited_for, copied and self._seconds(Demand(bytes=copied)))

    def read(self, run: Run) -> float:
        """When the stream comes to this task, in seconds."""
        return max(self._schedule.arrive(run))
