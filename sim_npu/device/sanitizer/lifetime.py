"""Finding work that uses memory after the caching allocator has taken it back."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sim_npu.device.memory.allocator import GRAIN, Arena, Block
from sim_npu.device.sanitizer.races import Run, Use
from sim_npu.device.tasks.ordering import Strand, Timeline
from sim_npu.device.tasks.task import Task
from sim_npu.errors import Check, Finding
from sim_npu.tensor import Buffer
from sim_npu.tensor.extent import Extent
from sim_npu.tensor.shadow import Mark
from sim_npu.verdict.callers import caller

REUSED = Check(
    "memory.reused-too-soon",
    "error",
    "A dropped tensor's memory is given to a new one while another stream may still be using it.",
    "Call record_stream(other) on the dropped tensor, or make its own stream wait for the other.",
)
DANGLING = Check(
    "memory.dangling",
    "error",
    "A weak reference or a replay uses memory that has gone back to the allocator.",
    "Keep the tensor itself for as long as it is used.",
)
OVERWRITTEN = Check(
    "memory.overwritten-by-graph",
    "error",
    "A tensor of a graph pool is used after other work has reused its memory, and what was there "
    "reaches the host or a result.",
    "Keep the tensor during the capture, replay graphs that share a pool in the order of their "
    "capture, or clone the result before the next replay.",
)


class Reuse(str):
    """The origin of the poison that stands for other work's data. It travels with that poison."""


@dataclass(eq=False)
class _Ghost:
    block: Block
    uses: Collection[Use]


class _Writers:
    """Which run last wrote each grain of a segment."""

    def __init__(self, size: int) -> None:
        self.turns, self.turn = np.zeros(size // GRAIN, np.int64), 0
        self.runs: dict[int, tuple[int, object]] = {}
        """By the start of the block that it wrote."""


class Lease:
    """An allocation's time in a block."""

    dropped_at: int | None = None
    """How many times work had been queued when the tensor was dropped."""
    weakly_held = False
    written = 0
    """In a graph pool, the turn of its last write."""

    def __init__(self, arena: Arena, block: Block, timeline: Timeline) -> None:
        self.arena, self.block = arena, block
        self.recorded: set[Strand] = set()
        """The streams given to `record_stream`."""
        self._ghosts: list[_Ghost] = []
        if arena.ghosts:
            known = arena.stream.clock, timeline.host
            for ghost in arena.ghosts.copy():
                if not arena.in_graph and all(
                    timeline.precedes(use.run.epoch, *known) for use in ghost.uses
                ):
                    arena.ghosts.remove(ghost)
                elif ghost.block.overlaps(block):
                    self._ghosts.append(ghost)

    def end(self, uses: dict[object, Use], timeline: Timeline, *, branched: bool) -> None:
        """Leaves word, for the block's next owners, of the uses that may not have finished.

        In a capture that has `branched`, those are yet to come, with each replay.
        """
        if branched and self.arena.in_graph:
            self.arena.ghosts.append(_Ghost(self.block, uses.values()))
        elif others := [use for use in [*uses.values()] if use.run.strand is not self.arena.stream]:
            known = timeline.host, self.arena.stream.clock, *(each.clock for each in self.recorded)
            if left := [use for use in others if not timeline.precedes(use.run.epoch, *known)]:
                self.arena.ghosts.append(_Ghost(self.block, left))

    def _grains(self, buffer: Buffer) -> slice:
        first = self.block.start + buffer.offset
        return slice(first // GRAIN, -(-(first + buffer.extent.nbytes) // GRAIN))

    def claim(self, writer: object, buffer: Buffer) -> None:
        segment, start, _ = self.block
        if self.arena.in_graph:
            writers = segment.writers = segment.writers or _Writers(segment.size)
            self.written = writers.turn = writers.turn + 1
            writers.turns[self._grains(buffer)] = self.written
            writers.runs[start] = self.written, writer

    def write(self, run: Run, buffer: Buffer, timeline: Timeline) -> Iterator[Finding]:
        self.claim(run, buffer)
        for use in (use for ghost in self._ghosts for use in ghost.uses):
            if use.is_pending(timeline, run.strand.clock):
                yield REUSED.finding(
                    f"{run} writes a new tensor into the memory of a dropped one, which {use.run} "
                    f"{use.verb}, with nothing to order them"
                )
                break

    def reused_by(self, buffer: Buffer) -> object:
        """The work that has overwritten some of these bytes since the tensor's last write."""
        writers = self.block.segment.writers
        if (latest := writers.turns[self._grains(buffer)].max()) <= self.written:
            return None
        return next((run for turn, run in writers.runs.values() if turn == latest), "a replay")

    def spoil(self, buffer: Buffer) -> None:
        """Poisons what other work has overwritten. A kernel may read that, as padding."""
        if other := self.reused_by(buffer):
            root: Any = buffer.root
            grains = self._grains(buffer)
            lost = self.block.segment.writers.turns[grains] > self.written
            edges = np.flatnonzero(np.diff(lost, prepend=False, append=False)) + grains.start
            for start, stop in (edges * GRAIN - self.block.start).reshape(-1, 2).tolist():
                root.part(Extent(start, min(stop, root.nbytes) - start)).poison()
            place = root.shadow.allocated_at or "a graph's capture"
            root.shadow.origin = Reuse(f"{place}, whose memory {other} has since reused")

    def is_gone(self, queued_at: int) -> bool:
        """A graph pool keeps the memory of dropped tensors: weak references are made for that."""
        dropped = self.dropped_at is not None and self.dropped_at < queued_at
        return dropped and (self.arena.abandoned or not self.arena.in_graph)


def _is_spoiled(buffer: Buffer) -> bool:
    shadow = buffer.root.shadow
    if not isinstance(shadow.origin, Reuse):
        return False
    marks = shadow.read_from(buffer.offset, buffer.extent.nbytes, np.zeros(1, np.int64))
    return bool(marks[0] & Mark.POISON)


def spoiled_input(task: Task) -> str:
    """The origin of another graph's data that the task computes with, if there is any."""
    for buffer in (*task.reads, *task.updates):
        if _is_spoiled(buffer) and not task.only_moves(buffer):
            return buffer.root.shadow.origin
    return ""


def find_absorbed(task: Task, run: Run, origin: str) -> Iterator[Finding]:
    """After the run. If no result holds the poison, as with a sum, the host could not be told."""
    if not any(map(_is_spoiled, task.writes)):
        yield OVERWRITTEN.finding(f"{run} computes with values from a tensor allocated at {origin}")


def _dangling(who: object, verb: str, buffer: Buffer) -> Finding:
    place = buffer.shadow.allocated_at
    made = place and f"was allocated at {place} and "
    return DANGLING.finding(f"{who} {verb} a tensor that {made}has been dropped")


def find_stale_copy(buffer: Buffer, writes: bool, now: int) -> Iterator[Finding]:
    """For a copy that the host makes itself."""
    lease = buffer.root.lease
    if lease.weakly_held and lease.is_gone(now):
        yield _dangling(f"A copy at {caller()}", "writes" if writes else "reads", buffer)
    elif writes:
        lease.claim("a copy from the host", buffer)
    elif lease.written:
        lease.spoil(buffer)


def find_stale_memory(
    task: Task, run: Run, timeline: Timeline, queued_at: int, *, replayed: bool
) -> Iterator[Finding]:
    for writes, buffers in ((False, task.reads), (True, task.writes)):
        for buffer in buffers:
            if (lease := buffer.root.lease) is None:
                continue
            if lease.dropped_at is not None and lease.is_gone(queued_at):
                if lease.weakly_held or (replayed and writes and buffer.root.is_dropped()):
                    yield _dangling(run, "writes" if writes else "reads", buffer)
            elif writes and (lease._ghosts or lease.arena.in_graph):
                if lease.written and buffer in task.updates:
                    lease.spoil(buffer)
                yield from lease.write(run, buffer, timeline)
            elif lease.written and not writes:
                if not task.learns_uses:
                    lease.spoil(buffer)
                elif (other := lease.reused_by(buffer)) and not any(
                    map(buffer.overlaps, task.writes)
                ):
                    problem = f"{run} reads a tensor whose memory {other} has since reused"
                    yield OVERWRITTEN.finding(problem)  # It has run, so poison would come too late.
