"""Keeps an allocation equal to its segment, and finds the races and dangling uses of processes.

A segment's notes list the `handles` that no receiver has given back, and the `uses` that their
processes have not waited for. Nothing else can order two processes, so meeting one is a race.
"""

import json
import math
import os
import secrets
import weakref
from collections.abc import Iterator
from functools import partial

import numpy as np

from sim_npu.device.sanitizer.origins import packed, unpacked
from sim_npu.device.streams.scheduler import Action, Scheduler
from sim_npu.device.tasks.ordering import NEVER, Run
from sim_npu.device.tasks.task import REACH, WRITE, Operand
from sim_npu.errors import Finding
from sim_npu.tensor.borrowed import BorrowedBuffer
from sim_npu.tensor.extent import Extent
from sim_npu.tensor.footprint import Footprint
from sim_npu.tensor.shadow import Mark
from sim_npu.torch_backend.tensors.sharing import checks
from sim_npu.torch_backend.tensors.sharing.segments import BLOCK, Notes, Segment

_MOST_SPANS, _MOST_USES, _LONGEST_TEXT = 256, 256, 400
"""What the notes have room for. A race with what is left out goes unnoticed."""


def loss(segment: Segment, notes: Notes) -> str:
    """What has become of the memory, if it is gone."""
    if not notes:
        return (
            "has been put to sleep since it was shared, or has been dropped by the process that "
            "shared it and by a receiver of its handle"
        )
    if not segment.file.is_open_in(notes["owner"]):
        return f"was shared at {notes['place']} by a process that has exited"
    return ""


class Mirror:
    """An allocation's `shared`. It lasts as long as that, and keeps no reference to it."""

    def __init__(self, segment: Segment, root: BorrowedBuffer, *, is_owner: bool) -> None:
        self.segment, self.is_owner = segment, is_owner
        self.handle: int | None = None
        """The one that a receiver gives back when it drops the memory."""
        self._name, self._pid = secrets.token_hex(8), os.getpid()
        self._seen = np.zeros(segment.blocks, np.int32)
        self._origin = ""
        """That of the poison, as it was last taken from the notes or put there."""
        self._unawaited: dict[str, Action] = {}
        root.shared = self
        weakref.finalize(root, self._drop).atexit = False

    # Bytes.

    def fetch(self, buffer: BorrowedBuffer) -> None:
        """Takes in what other processes have written to it."""
        first, last = buffer.offset // BLOCK, (buffer.offset + buffer.nbytes - 1) // BLOCK
        with self.segment.notes() as notes:
            versions = self.segment.entries(first, len(self._seen[first : last + 1]))["version"]
            for at in np.flatnonzero(versions > self._seen[first : last + 1]).tolist():
                self._load(buffer.root, first + at)
                self._seen[first + at] = versions[at]
            if (origin := notes.get("origin", self._origin)) != self._origin:
                self._origin, buffer.root.shadow.origin = origin, unpacked(origin)

    def publish(self, written: Operand) -> None:
        """Lets other processes see these bytes, and their marks."""
        root, (starts, stops) = written.root, written.footprint.spans
        assert isinstance(root, BorrowedBuffer)
        edges = np.arange(self.segment.blocks + 1) * BLOCK
        firsts, lasts = stops.searchsorted(edges[:-1], "right"), starts.searchsorted(edges[1:])
        with self.segment.notes() as notes:
            for block in np.flatnonzero(firsts < lasts).tolist() if notes else ():
                version = int(self.segment.entries(block, 1)["version"][0])
                if version > self._seen[block]:  # Others have written the rest of it meanwhile.
                    inside = slice(firsts[block], lasts[block])
                    self._load(root, block, Footprint.of(starts[inside], stops[inside]))
                self._seen[block] = self.segment.store(block, version, *_contents(root, block))
            if notes and root.shadow.may_hold & Mark.POISON:
                notes["origin"] = self._origin = packed(root.shadow.origin)

    def _load(self, root: BorrowedBuffer, block: int, kept: Footprint | None = None) -> None:
        start, stop = _range(root, block)
        data, marks = self.segment.load(block, stop - start)
        if kept:
            unit, at = kept.units()
            places = (at[:, None] * unit + np.arange(unit)).ravel()
            own, (own_data, own_marks) = (
                np.isin(np.arange(start, stop), places),
                _contents(root, block),
            )
            own_marks = own_marks.repeat(len(own) // len(own_marks))
            data, marks = np.where(own, own_data, data), np.where(own, own_marks, marks)
        if len(data) == 1 and not data[0]:
            root.part(Extent(start, stop - start)).zero()  # Which takes no memory in a large one.
        else:
            root.memory[start:stop] = data
        if len(changes := np.flatnonzero(marks[1:] != marks[:-1]) + 1):
            unit = int(np.gcd.reduce(changes, initial=math.gcd(start, stop)))
            root.shadow.write(unit, np.arange(start // unit, stop // unit), marks[::unit])
        else:
            root.shadow.fill_range(start, stop, int(marks[0]))

    # Order.

    def used(self, operand: Operand, run: Run, scheduler: Scheduler) -> list[Finding]:
        """Called when a task has run."""
        if operand.role == REACH:
            return []
        if writes := bool(operand.role & WRITE):
            self.publish(operand)
        if not scheduler.sanitizer.checks:
            return []
        with self.segment.notes() as notes:
            use = f"{run} {'writes' if writes else 'reads'} a tensor that"
            if not self.is_owner and (gone := loss(self.segment, notes)):
                return [checks.DANGLING.finding(f"{use} {gone}")]
            rival = next(self._rivals(notes, operand.footprint, writes), None)
            self.note(notes, run, operand.footprint, writes, scheduler)
        return [checks.RACE.finding(f"{use} {rival}, and has not waited for")] if rival else []

    def _rivals(self, notes: Notes, used: Footprint, writes: bool) -> Iterator[str]:
        for pid, run, wrote, spans in notes["uses"].values():
            clashes = (writes or wrote) and pid != self._pid and self.segment.file.is_open_in(pid)
            if clashes and used.meets(Footprint.of(*np.array(spans, np.int64))):
                yield f"another process {'writes' if wrote else 'reads'} in {run}"

    def note(
        self, notes: Notes, run: Run, used: Footprint, writes: bool, scheduler: Scheduler
    ) -> None:
        """Lists a use until this process's host has waited for it."""
        if run.epoch is NEVER:
            return
        spans = [each[:_MOST_SPANS].tolist() for each in used.spans]
        key, uses = f"{self._name} {run.epoch[0]} {writes} {hash(json.dumps(spans))}", notes["uses"]
        uses[key] = self._pid, f"{run}"[-_LONGEST_TEXT:], writes, spans
        if len(uses) > _MOST_USES:
            del uses[oldest := next(iter(uses))]
            scheduler.unawaited.pop(self._unawaited.pop(oldest, None), None)  # type: ignore[arg-type]
        action = self._unawaited.setdefault(key, partial(self._awaited, key))
        scheduler.unawaited.pop(action, None)
        scheduler.unawaited[action] = run.epoch

    def _awaited(self, key: str) -> list[Finding]:
        self._unawaited.pop(key, None)
        with self.segment.notes() as notes:
            notes.get("uses", {}).pop(key, None)
        return []

    # Lifetime.

    def release(self, root: BorrowedBuffer) -> str:
        """The sender's memory goes to sleep. What wakes is other memory, which nobody else has.

        Returns a use by another process that this cuts short, if there is one.
        """
        root.shared = None
        with self.segment.notes() as notes:
            rivals = self._rivals(notes, Footprint.whole(root.extent), True) if notes else ()
            rival = next(iter(rivals), "")
            notes.clear()
        return rival

    def _drop(self) -> None:
        """PyTorch keeps a sender's memory until each of its handles has been given back.

        A receiver waits for its stream before it gives one back.
        """
        if os.getpid() != self._pid:
            return
        with self.segment.notes() as notes:
            if not notes:
                return
            notes["dropped"] |= self.is_owner
            notes["handles"] = [each for each in notes["handles"] if each != self.handle]
            for key in () if self.is_owner else list(self._unawaited):
                notes["uses"].pop(key, None)
            if notes["dropped"] and not notes["handles"]:
                notes.clear()


def _range(root: BorrowedBuffer, block: int) -> tuple[int, int]:
    return block * BLOCK, min((block + 1) * BLOCK, root.nbytes)


def _contents(root: BorrowedBuffer, block: int) -> tuple[np.ndarray, np.ndarray]:
    """Its bytes, and the marks of equal parts of them."""
    start, stop = _range(root, block)
    marks, shadow = np.zeros(1, np.uint8), root.shadow
    if shadow.may_hold:
        unit = math.gcd(shadow.grain, start, stop)
        marks = shadow.read(unit, np.arange(start // unit, stop // unit))
    return root.memory[start:stop], marks
