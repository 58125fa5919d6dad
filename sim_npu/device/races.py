"""Finding buffers that two streams use with nothing to order them, by vector clocks.

The simulator's own order is deterministic, so a race never shows in its numbers. It is reported
because the device is free to choose another order.
"""

from collections.abc import Iterator
from dataclasses import replace

from sim_npu.device.tasks import Clock, Task
from sim_npu.errors import Check, Finding

RACE = Check(
    "stream.race",
    "error",
    "A stream writes a buffer that another uses, in no set order. On a cache it is a warning.",
    "Record an event after the first and wait for it before the second, or synchronize.",
)
_REMEMBERED = 64
"""Uses kept for each allocation. Forgetting the oldest can only miss a race."""


def note_uses(task: Task, stream: int, clock: Clock) -> None:
    for writes, buffers in ((False, task.reads), (True, task.writes)):
        for buffer in buffers:
            uses, use = buffer.root.uses, (stream, writes, buffer.offset, buffer.nbytes)
            uses.pop(use, None)
            uses[use] = clock[stream], task.name, buffer in task.partial_writes
            if len(uses) > _REMEMBERED:
                del uses[next(iter(uses))]


def find_races(task: Task, stream: int, clock: Clock) -> Iterator[Finding]:
    """A race on a cache is only a warning, since the two may well touch different rows.

    So is a write to part of what is being copied to the host, which may not look at that part.
    """
    for buffer in (*task.writes, *task.reads):
        for (other, wrote, start, size), (count, name, partial) in buffer.root.uses.items():
            if count <= clock.get(other, 0):
                continue
            writes = buffer in task.writes
            overlaps = -size < start - buffer.offset < buffer.nbytes
            if overlaps and (writes or wrote):
                certain = (wrote and not partial) or (writes and buffer not in task.partial_writes)
                certain &= not (name.startswith("device to host") and buffer.nbytes < size)
                finding = RACE.finding(
                    f"{task.name} on stream {stream} {'writes' if writes else 'reads'} a buffer of "
                    f"{buffer.nbytes} bytes that {name} on stream {other} "
                    f"{'writes' if wrote else 'reads'}, with nothing to order them"
                )
                yield finding if certain else replace(finding, severity="warning")
                return
