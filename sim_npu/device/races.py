"""Finding buffers that two streams use with nothing to order them.

The simulator's own order is deterministic, so a race never shows in its numbers. It is reported
because the device is free to choose another order.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from sim_npu.device.ordering import Clock, Epoch, Strand, Timeline
from sim_npu.device.tasks import Task
from sim_npu.errors import Check, Finding
from sim_npu.tensor import Buffer
from sim_npu.tensor.extent import Extent

RACE = Check(
    "stream.race",
    "error",
    "A stream writes memory that another stream or a blocking copy uses, in no set order.",
    "Record an event after the first and wait for it before the second, or synchronize.",
)
PARTLY_COPIED = Check(
    "copy.source-partly-written",
    "warning",
    "Another stream writes to part of a tensor that is being copied to the host, so that part "
    "arrives either old or new.",
    "If the host uses that part, make the writing stream wait for the copy.",
)
_REMEMBERED = 64
"""Uses kept for each allocation. Forgetting the oldest can only miss a race."""


class Run(NamedTuple):
    """One run of a task."""

    name: str
    epoch: Epoch
    strand: Strand
    queue: Strand
    """The stream that ran it. That is not `strand` on a side branch of a replay."""
    host_result: Callable[[], object] | None = None
    submission: int = 0

    def __str__(self) -> str:
        return f"{self.name} on stream {self.strand.id}"


class Use(NamedTuple):
    run: Run
    extent: Extent
    wrote: bool
    partial: bool
    """Whether only some rows changed."""

    def is_pending(self, timeline: Timeline, *known: Clock) -> bool:
        """Whether none of the clocks knows of it. A copy that nobody can look at does not count."""
        result = self.run.host_result
        return not timeline.precedes(self.run.epoch, *known) and (
            not result or result() is not None
        )

    @property
    def verb(self) -> str:
        return "writes" if self.wrote else "reads"


def note_uses(task: Task, run: Run) -> None:
    for wrote, buffers in ((False, task.reads), (True, task.writes)):
        for buffer in buffers:
            uses, key = buffer.root.uses, (run.epoch[0], wrote, buffer.extent, not run.host_result)
            uses.pop(key, None)  # That one was earlier in the same lane.
            uses[key] = Use(run, buffer.extent, wrote, buffer in task.partial_writes)
            if len(uses) > _REMEMBERED:
                del uses[next(iter(uses))]


def conflicts(buffer: Buffer, writes: bool, timeline: Timeline, *known: Clock) -> Iterator[Use]:
    """The earlier uses that this one must come after, and that none of the clocks knows of."""
    return (
        use
        for use in buffer.root.uses.values()
        if (writes or use.wrote)
        and use.is_pending(timeline, *known)
        and use.extent.overlaps(buffer.extent)
    )


def race(who: object, writes: bool, buffer: Buffer, use: Use, check: Check = RACE) -> Finding:
    return check.finding(
        f"{who} {'writes' if writes else 'reads'} a buffer of {buffer.nbytes} bytes that "
        f"{use.run} {use.verb}, with nothing to order them"
    )


def find_races(task: Task, run: Run, timeline: Timeline) -> Iterator[Finding]:
    for writes, buffers in ((True, task.writes), (False, task.reads)):
        for buffer in buffers:
            for use in conflicts(buffer, writes, timeline, run.strand.clock):
                whole = writes and buffer not in task.partial_writes
                if use.run.host_result and not (whole and buffer.nbytes >= use.extent.nbytes):
                    yield race(run, writes, buffer, use, PARTLY_COPIED)
                elif whole or (use.wrote and not use.partial):
                    yield race(run, writes, buffer, use)
                    return
