"""A paged cache by slots: where a token's bytes lie in either layout, and who put them there."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from sim_npu.device.sanitizer.sleeping import Discarded, Dummy
from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.ops.define.indexing import take
from sim_npu.ops.define.poison import check_indices, more, uninitialised
from sim_npu.ops.define.protocol import Rows, Taint
from sim_npu.ops.define.remembering import by_values
from sim_npu.tensor import nz_strip
from sim_npu.tensor.buffer import Data
from sim_npu.tensor.footprint import Footprint
from sim_npu.tensor.shadow import Mark, Shadow

SLOT_RANGE = Check(
    "cache.slot-range",
    "error",
    "A slot lies outside the cache.",
    "A slot is block * block size + row.",
)
REPEATED_SLOT = Check(
    "cache.repeated-slot",
    "warning",
    "Two tokens are written to one slot. Which wins is a race on the device; here the last does.",
    "Give each token a slot of its own, and padding the slot -1.",
)
UNWRITTEN_SLOT = Check(
    "cache.unwritten-slot",
    "error",
    "Attention reads a slot that is unwritten or stale, or was written from uninitialised memory.",
    "Write every token that the length counts, to the slot that the block table leads to.",
)
STALE = "is stale: its PageAllocator took it back, and nothing has written it since"
WRONG_LAYOUT = Check(
    "cache.layout",
    "error",
    "A page that was written as NZ is read as ND, or the reverse.",
    "Write and read the cache in the same mode.",
)


def _runs(slots: np.ndarray, block_size: int, strips: int) -> np.ndarray:
    block, row = np.divmod(slots.astype(np.int64)[:, None], block_size)
    return (block * strips + np.arange(strips)) * block_size + row


@by_values
def _placed(slots: np.ndarray, capacity: int, *layout: int) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that are written, and their runs."""
    tokens = np.flatnonzero((slots >= 0) & (slots < capacity))[::-1]
    tokens = tokens[np.unique(slots[tokens], return_index=True)[1]]
    return tokens, _runs(slots[tokens], *layout)


@by_values
def _are_sound(slots: np.ndarray, capacity: int) -> bool:
    """Whether each is -1, or inside the cache and no other token's."""
    return len(_placed(slots, capacity, 1, 1)[0]) == np.count_nonzero(slots != -1)


class Cache(NamedTuple):
    """The cache in input `slot`. Token slot `s` is `divmod(s, block_size)`: a block and a row."""

    slot: str
    blocks: int
    block_size: int
    width: int
    """Elements a token, all heads together."""
    dtype: np.dtype
    nz: bool

    @classmethod
    def of(cls, call: Call, slot: str, *, nz: bool) -> Self:
        """From a descriptor `[blocks, block size, ...]`, or NZ `[blocks, *, block size, *]`."""
        desc = call[slot]
        blocks, size = desc.shape[0], desc.shape[2 if nz else 1]
        return cls(slot, blocks, size, math.prod(desc.shape[1:]) // size, desc.dtype.numpy, nz)

    @property
    def capacity(self) -> int:
        return self.blocks * self.block_size

    @property
    def _run(self) -> int:
        """How many of a token's elements lie together."""
        return nz_strip(self.dtype) if self.nz else self.width

    @property
    def _mark(self) -> Mark:
        if self.block_size == 1 or self.width * self.dtype.itemsize <= 32:
            return Mark.WRITTEN  # The two layouts are the same bytes.
        return Mark.NZ if self.nz else Mark.ND

    @property
    def _geometry(self) -> tuple[int, int, int]:
        """Its slots, its block size and the runs of a token."""
        return self.capacity, self.block_size, self.width // self._run

    def _runs(self, slots: np.ndarray) -> np.ndarray:
        """`[len(slots), runs a token]`: the indices of those runs in the buffer."""
        return _runs(slots, *self._geometry[1:])

    def slots(self, pages: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The slots of these positions in a sequence whose blocks are `pages`."""
        index, row = np.divmod(positions, self.block_size)
        return pages[index].astype(np.int64) * self.block_size + row

    def write(self, slots: np.ndarray, rows: Data, taint: Taint | None = None) -> Rows:
        """Puts `rows[t]` in `slots[t]`, unless that is outside the cache. The last writer wins."""
        tokens, runs = _placed(slots, *self._geometry)
        if taint is not None:
            taint = Taint(np.repeat(taint.rows[tokens], runs.shape[1]), taint.origin)
        data = take(rows, tokens).reshape(runs.size, self._run)
        return Rows(runs.ravel(), data, taint, cache_mark=self._mark)

    def read(self, call: Call, slots: np.ndarray) -> Data:
        """`[len(slots), width]`, for slots inside the cache. Rows on a card stay there."""
        runs = call.buffer(self.slot).data_rows(self._runs(slots).ravel(), self._run, self.dtype)
        return runs.reshape(len(slots), self.width)

    def marks(self, call: Call, slots: np.ndarray) -> np.ndarray:
        call.followed.add(self.slot)
        shadow = call.buffer(self.slot).shadow
        marks = shadow.read(self._run * self.dtype.itemsize, self._runs(slots))
        return np.bitwise_or.reduce(marks, axis=1)

    def taint(self, call: Call, slots: np.ndarray) -> Taint | None:
        """Which of these slots hold poison, for an operator that copies them."""
        shadow = call.buffer(self.slot).shadow
        if not shadow.may_hold & Mark.POISON:
            return None
        return Taint((self.marks(call, slots) & Mark.POISON) != 0, shadow.origin)

    def note_reads(
        self, call: Call, table: np.ndarray, lengths: np.ndarray, starts: np.ndarray | None = None
    ) -> None:
        """Tells the race detector which tokens are read, so that a stream may write the others."""
        size, stops = self.block_size, lengths.tolist()
        firsts = [0] * len(stops) if starts is None else starts.tolist()
        pages = table[:, : max(-(-max(stops, default=0) // size), 0)].copy()

        def runs() -> np.ndarray:
            spans = zip(pages, firsts, stops, strict=False)
            slots = [self.slots(row, np.arange(first, stop)) for row, first, stop in spans]
            return self._runs(np.concatenate([np.zeros(0, np.int64), *slots]))

        buffer, unit = call.buffer(self.slot), self._run * self.dtype.itemsize
        call.rows_read.append((buffer, Footprint.rows(buffer.extent, unit, runs, pages.size)))

    def check_reads(
        self,
        call: Call,
        table: np.ndarray,
        lengths: np.ndarray,
        *,
        attended: bool = True,
        starts: np.ndarray | None = None,
    ) -> Iterator[Hazard]:
        """Finds sequences whose tokens are in the other layout or, if `attended`, never written.

        The table must be sound for these lengths. Whole pages are screened first, so that only a
        sequence's last, partly written page is normally looked at slot by slot. With `starts`,
        a sequence's earlier positions, such as have left its window, do not count.
        """
        self.note_reads(call, table, lengths, starts)
        call.followed.add(self.slot)
        shadow, size = call.buffer(self.slot).shadow, self.block_size
        if shadow.may_hold in (0, self._mark):  # It was uploaded, or only ever written like this.
            return
        foreign = (Mark.ND | Mark.NZ) & ~self._mark if self._mark else Mark.WRITTEN
        suspect = int(foreign | (Mark.POISON if attended else 0)) & shadow.may_hold
        if not suspect:
            return
        owner, column = np.nonzero(np.arange(table.shape[1]) * size < lengths[:, None])
        pages = table[owner, column].astype(np.int64)
        flagged = (shadow.read(size * self.width * self.dtype.itemsize, pages) & suspect) != 0
        positions = column[flagged, None] * size + np.arange(size)
        used = positions < lengths[owner[flagged], None]
        if starts is not None:
            used &= positions >= starts[owner[flagged], None]
        slots = (pages[flagged, None] * size + np.arange(size))[used]
        owner, positions = np.broadcast_to(owner[flagged, None], used.shape)[used], positions[used]
        marks = self.marks(call, slots)
        misread = (marks & int(foreign)) != 0
        explained = np.isin(owner, owner[misread])  # The wrong layout accounts for any poison.
        poisoned = ((marks & suspect) != 0) & ~explained
        poisoned &= ~dummies(call, shadow, marks, slots // size, owner)
        for check, wrong, what in (
            (
                WRONG_LAYOUT,
                misread,
                f"was written as {Mark(foreign).name} and is read as {self._mark.name}",
            ),
            (UNWRITTEN_SLOT, poisoned, self._history(shadow, marks[poisoned])),
        ):
            if wrong.any():
                first, sequences = wrong.argmax(), np.unique(owner[wrong])
                problem = (
                    f"{call.label(self.slot)}: sequence {owner[first]}, position "
                    f"{positions[first]} (slot {slots[first]} in block {slots[first] // size}) "
                    f"{what}{more(sequences.size)}"
                )
                yield check.found(call, problem, sequences)

    def _history(self, shadow: Shadow, marks: np.ndarray) -> str:
        """How the first of these poisoned slots came to be so. A write leaves its layout."""
        if (marks[:1] & Mark.STALE).any():
            return STALE
        if (marks[:1] & int(self._mark)).any():
            return f"was written from {uninitialised(shadow.origin)}"
        own = "" if isinstance(shadow.origin, Discarded) else shadow.allocated_at
        return f"is {uninitialised(own or shadow.origin)}"


def dummies(
    call: Call, shadow: Shadow, marks: np.ndarray, blocks: np.ndarray, owners: np.ndarray
) -> np.ndarray:
    """Which slots are read by sequences that attend only what waking has left in block 0.

    Servers point warm-up runs and padding there. Their results become poison, and are not errors.
    """
    if not isinstance(shadow.origin, Discarded):
        return np.zeros(marks.shape, bool)
    found = ~np.isin(owners, owners[(blocks != 0) | (marks != Mark.POISON)])
    if found.any():
        call.dummy = Dummy(shadow.origin)
    return found


def check_caches(
    call: Call, slots: tuple[str, ...], table: np.ndarray, lengths: np.ndarray, *, nz: bool
) -> Iterator[Hazard]:
    """`Cache.check_reads` for each cache that attention reads."""
    for slot in slots:
        yield from Cache.of(call, slot, nz=nz).check_reads(call, table, lengths)


def check_slots(
    call: Call,
    slot: str,
    slots: np.ndarray,
    capacity: int,
    *,
    skipped: np.ndarray | None = None,
    positions: np.ndarray | None = None,
) -> Iterator[Hazard]:
    """Checks the `slots` that input `slot` leads to. `skipped` defaults to those that are -1.

    `positions` says which element of the input each slot comes from, unless they are one for one.
    A stray slot spoils nothing of the launch's own: that token is just not written.
    """
    yield from check_indices(call, slot)
    if skipped is None and _are_sound(slots, capacity):
        return
    positions = np.arange(len(slots)) if positions is None else positions
    tokens = np.flatnonzero(~(slots == -1 if skipped is None else skipped))
    inside = (slots[tokens] >= 0) & (slots[tokens] < capacity)
    if (stray := tokens[~inside]).size:
        problem = (
            f"{call.label(slot)}: position {positions[stray[0]]} leads to slot {slots[stray[0]]}, "
            f"but the cache has slots 0 to {capacity - 1}{more(stray.size, 'token')}"
        )
        yield SLOT_RANGE.found(call, problem, ())
    tokens = tokens[inside]
    tokens = tokens[np.argsort(slots[tokens], kind="stable")]
    if (repeats := np.flatnonzero(np.diff(slots[tokens]) == 0)).size:
        pair = tokens[repeats[0] : repeats[0] + 2]
        first, second = positions[pair]
        problem = f"positions {first} and {second} both lead to slot {slots[pair[0]]}"
        yield REPEATED_SLOT.found(
            call, f"{call.label(slot)}: {problem}{more(repeats.size, 'token')}"
        )


def distinct_slots(rng: np.random.Generator, tokens: int, capacity: int) -> np.ndarray:
    """A sample of slots, then -1 if they run out."""
    slots = np.full(tokens, -1, np.int32)
    slots[:capacity] = rng.choice(capacity, min(tokens, capacity), replace=False)
    return slots
