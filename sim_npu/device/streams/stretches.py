"""Neighbouring tasks of a replay, whose lifetimes and races can be checked all at once."""

import itertools
from collections.abc import Iterable

from sim_npu.device.sanitizer.races import Uses, any_pending
from sim_npu.device.streams.queues import Bundle, Step
from sim_npu.device.tasks.ordering import Clock, Timeline
from sim_npu.device.tasks.task import REACH, WRITE, Task


class Stretch(Bundle):
    """No event lies between them, so what other streams may be doing is the same for each."""

    def __init__(self, tasks: list[Task]) -> None:
        self.tasks = tasks
        operands = [each for task in tasks for each in task.operands]
        self._roots = {each.root for each in operands}
        written = {each.root for each in operands if each.role & (WRITE | REACH)}
        self._read: list[Uses] = [root.uses for root in self._roots - written]
        self._written: list[Uses] = [root.uses for root in written]
        for lease in filter(None, (root.lease for root in written)):
            self._written += lease.earlier_uses()

    def is_clear(self, clock: Clock, timeline: Timeline, queued_at: int) -> bool:
        """Whether no task can meet freed memory or another stream. If not, each must look."""
        for root in self._roots:
            lease = root.lease
            if root.freed_at or (lease and (lease.heirs or lease.is_gone(queued_at))):
                return False
        return not (
            any_pending(self._written, timeline, clock)
            or any_pending(self._read, timeline, clock, writes=True)
        )


def in_stretches(steps: Iterable[Step]) -> list[Step]:
    joined: list[Step] = []
    for (alone, branch), run in itertools.groupby(steps, lambda x: (x.task.stands_alone, x.branch)):
        same = [*run]
        joined += same if alone else [Step(Stretch([step.task for step in same]), branch)]
    return joined
