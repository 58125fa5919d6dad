"""What the sanitizer knows of a block of the caching allocator, and of those who had it before."""

from collections.abc import Iterator

from sim_npu.device.memory.allocator import Arena, Block
from sim_npu.device.sanitizer.races import Uses, pending
from sim_npu.device.tasks.ordering import Clock, Run, Strand, Timeline
from sim_npu.errors import Check, Finding
from sim_npu.tensor import Buffer

REUSED = Check(
    "memory.reused-too-soon",
    "error",
    "A dropped tensor's memory is given to a new one while another stream may still be using it.",
    "Call record_stream(other) on the dropped tensor, or make the writing stream wait for the "
    "one that used it.",
)


Ghost = tuple[int, int, Uses, dict[Strand, Clock]]
"""A range of a segment, the uses of a tensor that lay there, and how far the allocator waits
for other streams before it gives the range out again."""


def _reused(writer: Run, use: str) -> Finding:
    return REUSED.finding(
        f"{writer} writes a new tensor into the memory of a dropped one, which {use}, with nothing "
        "to order them"
    )


class Lease:
    """An allocation's time in a block."""

    dropped_at: int | None = None
    """How many times work had been queued when the tensor was dropped."""
    weakly_held = False
    in_pool = False
    """Whether it is a `PoolLease`."""
    suspect = False
    """Whether a use of it can be wrong, even by work that is ordered after all other."""
    ghosts: list[Ghost] | None = None
    """Outside a graph they are looked for only once a write could race with them."""
    recorded: frozenset[Strand] = frozenset()
    """The streams given to `record_stream`."""
    heirs: tuple[Uses, ...] = ()
    """Of the tensors that got its memory while work that may use it was being held back."""
    opener = 0
    """The moment of the first task that was captured or held back with it. If there is one, some
    of its uses may come after the tensor is dropped."""

    def __init__(self, arena: Arena, block: Block, uses: Uses, timeline: Timeline) -> None:
        self.arena, self.block, self._uses, self._timeline = arena, block, uses, timeline
        for earlier in block[0].overdue:
            if earlier.block[1] < block[2] and block[1] < earlier.block[2]:
                earlier.heirs += (uses,)

    def _inherit(self) -> list[Ghost]:
        """Takes the segment's ghosts over, as far as they lie in this block."""
        (segment, start, stop), own = self.block, []
        ghosts: dict[int, Ghost] = segment.ghosts
        for first, last, uses, awaited in list(ghosts.values()):
            if first < stop and start < last:
                own.append((max(first, start), min(last, stop), uses, awaited))
                del ghosts[first]
                if first < start:
                    ghosts[first] = first, start, uses, awaited
                if stop < last:
                    ghosts.setdefault(stop, (stop, last, uses, awaited))
        return own

    def end(self, now: int) -> list[Ghost]:
        """Returns word for the block's next owners. Its own write had to follow the earlier."""
        self.dropped_at, self.suspect = now, True
        if not (self._uses or self.opener):
            return self.ghosts or []
        others = self.recorded and self.recorded - {self.arena.stream}
        awaited = {each: each.clock.copy() for each in others} if others else {}
        return [(self.block[1], self.block[2], self._uses, awaited)]

    def earlier_uses(self) -> list[Uses]:
        """Those of the tensors that had its memory."""
        return [ghost[2] for ghost in self._earlier()]

    def _earlier(self) -> list[Ghost]:
        self.ghosts = self._inherit() if self.ghosts is None else self.ghosts
        return self.ghosts

    def check_write(self, run: Run, buffer: Buffer) -> Iterator[Finding]:
        logs = () if self.in_pool else self._uses.items()
        if any(wrote and buffer.root.extent in log for (_, wrote, _), log in logs):
            return  # That write has been checked, and this one races with it or follows it.
        if (clock := run.strand.clock) != self._timeline.finished:
            others = (ghost[2:] for ghost in self._earlier() if ghost[2] is not self._uses)
            for uses, awaited in others:
                for use in pending(uses, self._timeline, clock, *awaited.values()):
                    if use.run.queue not in awaited:  # Or it was held back, and awaited too.
                        yield _reused(run, str(use))
                        return

    def use_late(self, run: Run, verb: str) -> Iterator[Finding]:
        """For work that was queued before the tensor was dropped, and has been held back."""
        for uses in () if run.queue in self.recorded - {self.arena.stream} else self.heirs:
            if use := next(pending(uses, self._timeline, run.strand.clock, writes=True), None):
                yield _reused(use.run, f"{run} {verb}")
                return

    def is_gone(self, queued_at: int) -> bool:
        """A graph pool keeps the memory of dropped tensors: weak references are made for that."""
        dropped = self.dropped_at is not None and self.dropped_at < queued_at
        return dropped and (self.arena.abandoned or not self.in_pool)
