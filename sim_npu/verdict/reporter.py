"""This process's end of a run. It joins as soon as it imports anything that can fail."""

import contextlib
import itertools
import json
import mmap
import os
import tempfile
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

from sim_npu.verdict import tracebacks
from sim_npu.verdict.allow import Allowance
from sim_npu.verdict.callers import is_inside
from sim_npu.verdict.finding import Finding
from sim_npu.verdict.journal import Journal

VARIABLE = "SIM_NPU_RUN"
RECORDS, SETTINGS, TALLY = "records.jsonl", "settings.json", ".tally"
KEPT_PER_RULE = 32
"""The bound is per rule, so that a warning at every step cannot crowd out a later error."""
_ONLOOKER = "_pytest._io.saferepr"
"""It shows a failed test's tensors, and is no part of the program."""
NOBODY = 0
owners = itertools.count(NOBODY + 1)
"""Numbers for sanitizers, each of which can withdraw only its own findings."""


class Reporter:
    def __init__(self, folder: Path) -> None:
        settings = json.loads((folder / SETTINGS).read_bytes())
        self.folder, self.journal = folder, Journal(folder / RECORDS)
        self.strict: bool = settings["strict"]
        self.quiet = False
        """Whether findings are left out of the log, since the verdict will show them."""
        self._allowances = [Allowance(*each) for each in settings["allow"]]
        self.restart()

    def restart(self) -> None:
        """As if this process had reported and launched nothing."""
        self._tally: memoryview | None = None
        self.forget()

    def forget(self) -> None:
        """What has been reported is reported again when it next happens."""
        self._told: dict[tuple[int, str, bool], set[object]] = {}
        self._raisers: set[int] = set()
        self.first_new_owner = next(owners)

    def allows(self, finding: Finding) -> bool:
        return any(each.covers(finding) for each in self._allowances)

    def tell(self, finding: Finding, owner: int = NOBODY, *, raised: bool = False) -> bool:
        """Whether the verdict has it. Repeats count only if they are `raised`."""
        if is_inside(_ONLOOKER):
            return True
        allowed = self.allows(finding)
        if raised and not allowed:
            self._raisers.add(owner)
            return self.journal.write("raised", owner, astuple(finding))
        told = self._told.setdefault((owner, finding.rule, allowed), set())
        if finding.key in told or len(told) >= KEPT_PER_RULE:
            return True
        told.add(finding.key)
        return self.journal.write("allowed" if allowed else "found", owner, astuple(finding))

    def cleared(self, owner: int) -> None:
        self._told = {key: x for key, x in self._told.copy().items() if key[0] != owner}
        self.journal.write("cleared", owner, None)

    def read_by_program(self, owner: int) -> None:
        if owner in self._raisers and owner > self.first_new_owner:
            self._raisers.discard(owner)
            self.journal.write("read", owner, None)

    def launched(self, *, checked: bool) -> None:
        """Counted in a mapped file, so that it costs little and outlives a kill."""
        if self._tally is None:
            self._tally = _new_tally(self.folder)
        self._tally[checked] += 1


def _new_tally(folder: Path) -> memoryview:
    zeros = bytearray(16)
    try:
        with tempfile.NamedTemporaryFile("r+b", 0, suffix=TALLY, dir=folder, delete=False) as file:
            file.write(zeros)
            return memoryview(mmap.mmap(file.fileno(), len(zeros))).cast("Q")
    except (OSError, ValueError):
        return memoryview(zeros).cast("Q")


def _inherited() -> Reporter | None:
    try:
        run = Reporter(Path(os.environ[VARIABLE]))
    except (KeyError, OSError):  # There is no run, or it has ended.
        return None
    tracebacks.leave_ours_out()
    return run


current = _inherited()


@contextlib.contextmanager
def reporting_to(run: Reporter | None) -> Iterator[None]:
    """`None` is for code that gives a verdict of its own."""
    global current
    outer, current = current, run
    try:
        yield
    finally:
        current = outer


def tell(finding: Finding, *, raised: bool = False) -> Finding:
    """Reports what no sanitizer has found. Returns it with its place."""
    finding = finding.placed()
    if current:
        current.tell(finding, raised=raised)
    return finding


def expected(error: BaseException | None) -> None:
    """This error was caught in order to be judged, so it fails no run. Nor does one that it quotes.

    Any other that lies behind it has been swallowed.
    """
    chain = tracebacks.chain(error)
    members = [x for each in chain if isinstance(each, BaseExceptionGroup) for x in each.exceptions]
    for each in chain:
        findings = getattr(each, "_recorded", ())
        if current and findings and (each in members or str(each) in str(error)):
            for finding in findings:
                current.journal.write("expected", NOBODY, astuple(finding))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: current.restart() if current else None)
