"""Finding buffers that two streams use with nothing to order them.

The simulator's own order is deterministic, so a race never shows in its numbers. It is reported
because the device is free to choose another order.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from sim_npu.device.tasks.ordering import Clock, Epoch, Strand, Timeline
from sim_npu.device.tasks.task import Access
from sim_npu.errors import Check, Finding
from sim_npu.tensor.extent import Extent
from sim_npu.tensor.footprint import Footprint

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
_MANY_INDICES = 1 << 18
"""Of the uses with more, a lane keeps only its last."""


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
    rows: Footprint | None
    """Set if it used only some of the extent."""

    def is_pending(self, timeline: Timeline, *known: Clock) -> bool:
        """Whether none of the clocks knows of it. A copy that nobody can look at does not count."""
        result = self.run.host_result
        return not timeline.precedes(self.run.epoch, *known) and (
            not result or result() is not None
        )

    @property
    def verb(self) -> str:
        return "writes" if self.wrote else "reads"


def note_uses(accesses: Iterable[Access], run: Run, timeline: Timeline) -> None:
    lane, downloads = run.epoch[0], run.host_result is not None
    for buffer, wrote, rows in accesses:
        uses = buffer.root.uses
        key: object = (lane, wrote, buffer.extent, downloads)
        if rows:
            key = rows if rows.indices <= _MANY_INDICES else (key,)
            _forget_finished_rows(uses, timeline)
        uses.pop(key, None)  # That one was earlier in the same lane.
        if len(uses) >= _REMEMBERED:  # Rows are many, and must not crowd the others out.
            alike = (old for old, use in uses.items() if (use.rows is None) == (rows is None))
            del uses[next(alike, next(iter(uses)))]
        uses[key] = Use(run, buffer.extent, wrote, rows)


def _forget_finished_rows(uses: dict[object, Use], timeline: Timeline) -> None:
    finished = []
    for key, use in uses.items():
        if use.rows:
            if not timeline.precedes(use.run.epoch, timeline.host):
                break
            finished.append(key)
    for key in finished:
        del uses[key]


def find_races(
    who: object, accesses: Iterable[Access], timeline: Timeline, *known: Clock
) -> list[Finding]:
    """The first clash with an earlier use that none of the clocks knows of, an error if any is."""
    found = []
    for buffer, writes, rows in accesses:
        for use in buffer.root.uses.values():
            if not (writes or use.wrote) or not use.is_pending(timeline, *known):
                continue
            if not use.extent.overlaps(buffer.extent):
                continue
            mine = rows or Footprint.whole(buffer.extent)
            theirs = use.rows or Footprint.whole(use.extent)
            if (rows or use.rows) and not mine.meets(theirs):
                continue
            problem = (
                f"{who} {'writes' if writes else 'reads'} {'rows of ' if rows or use.rows else ''}"
                f"a buffer of {buffer.nbytes} bytes that {use.run} {use.verb}, with nothing to "
                "order them"
            )
            if not use.run.host_result or mine.covers(theirs):
                return [RACE.finding(problem)]
            found = [PARTLY_COPIED.finding(problem)]
    return found
