"""The first process's end of a run: what has been reported, and the line that sums it up."""

import array
import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sim_npu.verdict.allow import Allowance
from sim_npu.verdict.finding import Finding
from sim_npu.verdict.journal import Journal, Process
from sim_npu.verdict.reporter import KEPT_PER_RULE, NOBODY, RECORDS, SETTINGS, TALLY

_MOST_PLACES = 4
ABSENT = "Looked for, and absent here:"


@dataclass(eq=False)
class Entry:
    finding: Finding
    process: Process | None
    """`None` for the program's first process."""
    allowed: bool = False
    raised: int = 0
    """How often it was raised and not expected. That fails the run."""
    was_raised: bool = False

    def __str__(self) -> str:
        label = f"{self.process}: " if self.process else ""
        return f"{'(expected) ' * (self.was_raised and not self.raised)}{label}{self.finding}"

    @property
    def kind(self) -> str:
        absent = self.finding.severity == "absent"
        return "allowed" if self.allowed else "absent" if absent else "findings"

    def to_json(self) -> dict[str, Any]:
        process = {"process": self.process._asdict()} if self.process else {}
        return asdict(self.finding) | {"fails": bool(self.raised)} | process


class Coverage(NamedTuple):
    launches: int
    """Those that the sanitizer checked."""
    unchecked: int
    processes: int
    """Those that launched anything."""


class Ledger:
    def __init__(
        self, folder: Path, allow: Sequence[Allowance], *, strict: bool, lost: Finding
    ) -> None:
        """`lost` is what it finds if records go missing."""
        self._lost = lost
        self._folder, self._settings = folder, json.dumps({"allow": allow, "strict": strict})
        self.first: int | None = None
        """The process whose entries need no label."""
        self.is_test = False
        """Whether that runs tests, which answer for their children and for devices of their own."""
        self.death: dict[str, Any] | None = None
        """What the program died of, if it said so."""
        self._entries: dict[tuple[Any, ...], Entry] = {}
        self.open()

    def open(self) -> None:
        """Also after a loss, so that later work can be judged."""
        (self._folder / SETTINGS).write_text(self._settings)
        self._journal, self.is_intact = Journal(self._folder / RECORDS), True
        self._journal.path.write_bytes(b"")

    def entries(self) -> list[Entry]:
        """All that stands, with what fails the run first."""
        try:
            for process, record in self._journal.read():
                self._take(process, *record)
        except FileNotFoundError:
            self.lose()
        return sorted(self._entries.values(), key=lambda x: (not x.raised, x.finding.severity))

    def lose(self) -> None:
        self.is_intact = False
        self._entries.setdefault((NOBODY, None, None), Entry(self._lost, None, raised=1))

    def take(self) -> list[Entry]:
        """As `entries`, which then start afresh."""
        entries, self._entries = self.entries(), {}
        return entries

    def _take(self, process: Process, what: str, owner: int, fields: Any) -> None:
        pid, answers = process.pid, self.is_test and process.pid == self.first
        if what == "died":
            self.death = fields
        elif what == "cleared":
            self._entries = {
                (by, of, key): entry
                for (by, of, key), entry in self._entries.items()
                if entry.kind != "findings"
                or not (of in (owner, NOBODY) if by == pid else answers and of is not None)
            }
        elif what == "read":
            for (by, of, _), entry in self._entries.items() if answers else ():
                entry.raised *= (by, of) != (pid, owner)
        elif what == "expected":
            wanted = Finding(*fields).key
            raised = [x for (*_, key), x in self._entries.items() if key == wanted and x.raised]
            for entry in raised[-1:]:
                entry.raised -= 1
        else:
            finding, label = Finding(*fields), None if pid == self.first else process
            entry = Entry(finding, label, allowed=what == "allowed")
            entry = self._entries.setdefault((pid, owner, finding.key), entry)
            entry.raised += what == "raised"
            entry.was_raised |= what == "raised"

    def coverage(self) -> Coverage:
        """Of runs inside this one too."""
        tallies = []
        for path in self._folder.rglob(f"*{TALLY}"):
            with contextlib.suppress(OSError, ValueError):
                unchecked, checked = array.array("Q", path.read_bytes())
                tallies.append((checked, unchecked))
        return Coverage(sum(x for x, _ in tallies), sum(x for _, x in tallies), len(tallies))


def shown(entries: Iterable[Entry]) -> list[Entry]:
    """The findings to list: no more of one rule than anyone would read."""
    counts: Counter[str] = Counter()
    listed = []
    for entry in entries:
        counts[entry.finding.rule] += entry.kind == "findings"
        if entry.kind == "findings" and counts[entry.finding.rule] <= KEPT_PER_RULE:
            listed.append(entry)
    return listed


def absent_names(asked: Iterable[str]) -> list[str]:
    """Without those that were asked of many packages, as a search of all modules does."""
    names = {name: name.rpartition(".")[2] for name in sorted(asked)}
    places = Counter(names.values())
    return [name for name, leaf in names.items() if places[leaf] <= _MOST_PLACES]


def last_line(coverage: Coverage, *, findings: int, failing: int, allowed: int) -> str:
    def count(number: int, noun: str) -> str:
        return f"{number} {noun}" + ("es" if noun.endswith(("ch", "ss")) else "s") * (number != 1)

    launches, processes = count(coverage.launches, "launch"), count(coverage.processes, "process")
    found = count(findings, "finding") if findings else "no findings"
    parts = [f"{found} in {launches} by {processes}"]
    if not coverage.launches:
        parts = [found] * bool(findings) + [f"nothing was checked: {launches} by {processes}"]
    if coverage.unchecked:
        parts.append(f"the sanitizer was off for {count(coverage.unchecked, 'other launch')}")
    if failing:
        parts.append(f"{failing} fail{'s' * (failing == 1)} the run")
    if allowed:
        parts.append(f"{allowed} allowed")
    return f"sim-npu: {'; '.join(parts)}"
