"""Finding buffers that two streams use with nothing to order them.

The simulator's own order is deterministic, so a race never shows in its numbers. It is reported
because the device is free to choose another order.

Each allocation has a log of its uses for each lane and kind of use, oldest first. A use is dropped
only when a later one stands for it, or when nothing that is yet to run can race with it.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from sim_npu.device.tasks.ordering import Clock, Run, Timeline
from sim_npu.device.tasks.task import REACH, WRITE, Operand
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
_SHORT_LOG = 32
"""At each multiple of this, the uses of one line that no event or wait separates become one."""
_LONGEST_LOG, _MOST_INDICES = 4096, 1 << 20
"""Past either, the older half of a log becomes one use, which ends when the last of them does."""
_MOST_RUNS = 1 << 16
"""Uses that become one, and have more runs of bytes, count as using all that lies between."""

Log = dict[Extent | Footprint, tuple[Run, Extent]]
Uses = dict[tuple[int, int, bool], Log]
"""By the lane, whether they write, and whether they are copies to the host."""


class Use(NamedTuple):
    run: Run
    extent: Extent
    wrote: int
    rows: Footprint | None
    """Set if it used only some of the extent."""

    def __str__(self) -> str:
        return f"{self.run} {'writes' if self.wrote else 'reads'}"


def note_uses(operands: Iterable[Operand], run: Run, timeline: Timeline) -> None:
    lane, downloads = run.epoch[0], run.host_result is not None
    for each in operands:
        if each.role == REACH:
            continue
        uses, extent = each.root.uses, each.buffer.extent
        kind = lane, each.role & WRITE, downloads
        each.root.last_run = run
        # One copy does not stand for another, since its destination may be dropped sooner.
        used = each.footprint if downloads else each.rows or extent
        if uses and (each.rows or (kind not in uses and len(uses) > _SHORT_LOG)):
            _forget_logs(uses, timeline)
        if kind not in uses:
            uses[kind] = {used: (run, extent)}
            continue
        if used in (log := uses[kind]):
            del log[used]
        else:
            _shorten(log, timeline, each.rows.indices if each.rows else 0)
        log[used] = run, extent


def _forget_logs(uses: Uses, timeline: Timeline) -> None:
    for kind, log in list(uses.items()):
        if timeline.precedes(_last(log).epoch, timeline.past):
            del uses[kind]


def _shorten(log: Log, timeline: Timeline, indices: int) -> None:
    """Before a use with so many `indices` is added."""
    over = itertools.takewhile(lambda x: timeline.precedes(log[x][0].epoch, timeline.past), log)
    for used in list(over):
        del log[used]
    if is_due := bool(log) and not len(log) % _SHORT_LOG:
        _merge(log, lambda at, run: (run.era, *_site(run)))
    if is_due or indices > _MOST_RUNS:
        indices = sum(used.indices for used in log if isinstance(used, Footprint))
        if indices > _MOST_INDICES or len(log) >= _LONGEST_LOG:
            half = len(log) // 2
            _merge(log, lambda at, run: max(at, half))


def _site(run: Run) -> tuple[object, ...]:
    return run.title, run.place, id(run.host_result)


def _merge(log: Log, group_of: Callable[[int, Run], object]) -> None:
    groups: dict[object, Log] = {}
    for at, (used, entry) in enumerate(log.items()):
        groups.setdefault(group_of(at, entry[0]), {})[used] = entry
    log.clear()
    for group in sorted(groups.values(), key=lambda group: _last(group).epoch):
        if len(group) > 1:
            runs, extents = zip(*group.values(), strict=True)
            run, start = runs[-1], min(each.offset for each in extents)
            if len({*map(_site, runs)}) > 1:
                run = replace(run, title=f"work up to {run.title}", host_result=None)
            span = Extent(start, max(each.offset + each.nbytes for each in extents) - start)
            parts = (Footprint.whole(x) if isinstance(x, Extent) else x for x in group)
            group = {Footprint.union(parts, _MOST_RUNS) or Footprint.whole(span): (run, span)}
        log.update(group)


def _last(log: Log) -> Run:
    return next(reversed(log.values()))[0]


def pending(uses: Uses, timeline: Timeline, *known: Clock, writes: bool = False) -> Iterator[Use]:
    """Those that none of the clocks knows of, or only such `writes`.

    A copy that nobody can look at does not count.
    """
    for (_, wrote, _), log in list(uses.items()):
        for used, (run, extent) in reversed(log.items()) if wrote or not writes else ():
            if timeline.precedes(run.epoch, *known):
                break
            if not run.host_result or run.host_result() is not None:
                yield Use(run, extent, wrote, used if isinstance(used, Footprint) else None)


def any_pending(
    many: Iterable[Uses], timeline: Timeline, clock: Clock, *, writes: bool = False
) -> bool:
    """Whether `pending` may give anything for any of these."""
    unknown = {lane for lane, count in timeline.finished.items() if clock.get(lane, 0) < count}
    for uses in many if unknown else ():
        for (lane, wrote, _), log in uses.items():
            matters = lane in unknown and (wrote or not writes)
            if matters and not timeline.precedes(_last(log).epoch, clock):
                return True
    return False


def find_races(run: Run, operands: Iterable[Operand], timeline: Timeline) -> list[Finding]:
    """The first clash with an earlier use that the run does not know of, an error if any is."""
    found = []
    for each in operands:
        buffer, writes = each.buffer, each.role & WRITE
        uses = {} if each.role == REACH else each.root.uses
        for use in pending(uses, timeline, run.strand.clock, writes=not writes):
            if not use.extent.overlaps(buffer.extent):
                continue
            mine, theirs = each.footprint, use.rows or Footprint.whole(use.extent)
            if (each.rows or use.rows) and not mine.meets(theirs):
                continue
            rows = "rows of " if each.rows or (use.rows and not use.run.host_result) else ""
            problem = (
                f"{run} {'writes' if writes else 'reads'} {rows}a buffer of {buffer.nbytes} bytes "
                f"that {use}, with nothing to order them"
            )
            if not use.run.host_result or mine.covers(theirs):
                return [RACE.finding(problem)]
            found = [PARTLY_COPIED.finding(problem)]
    return found
