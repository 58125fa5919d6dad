"""What becomes of findings: raised, logged or dropped, remembered, and told to the run."""

import threading
from collections.abc import Iterable

from absl import logging

from sim_npu._forks import freed_in_child
from sim_npu.device.tasks.activity import Observers
from sim_npu.errors import Finding, SanitizerError
from sim_npu.verdict import reporter

_RAISES = {"raise": ("error",), "strict": ("error", "warning"), "warn": (), "off": ()}
MODES = tuple(_RAISES)


class Sanitizer:
    def __init__(self, mode: str) -> None:
        self.mode = mode
        self.observers = Observers()
        self._number = next(reporter.owners)
        self._by_rule: dict[str, dict[object, Finding]] = {}
        self._lock = freed_in_child(threading.Lock())

    @property
    def mode(self) -> str:
        return self._mode

    @mode.setter
    def mode(self, mode: str) -> None:
        if mode not in MODES:
            raise ValueError(f"Unknown sanitize mode {mode!r}. Use one of: {', '.join(MODES)}.")
        self._mode, self.checks = mode, mode != "off"

    @property
    def findings(self) -> list[Finding]:
        if run := reporter.current:
            run.read_by_program(self._number)
        with self._lock:
            return [finding for kept in self._by_rule.values() for finding in kept.values()]

    def clear(self) -> None:
        """Withdraws its findings from the verdict too, and any `UnsupportedError` so far."""
        self.forget()
        if run := reporter.current:
            run.cleared(self._number)

    def forget(self) -> None:
        with self._lock:
            self._by_rule.clear()

    def count_launch(self) -> None:
        if run := reporter.current:
            run.launched(checked=self.checks)

    def report(self, findings: Iterable[Finding]) -> None:
        """Remembers the findings, logs the first of each rule, and raises as the mode says."""
        if not (self.checks and findings):
            return
        fatal, run = [], reporter.current
        for finding in findings:
            finding = finding.placed()
            raised = finding.severity in _RAISES[self.mode]
            told = run is not None and run.tell(finding, self._number, raised=raised)
            if run and run.allows(finding):
                continue
            first = self._remember(finding)
            if raised:
                fatal.append(finding)
            elif first and not (run and told and run.quiet):
                logging.warning("%s", finding)
        if fatal:
            raise SanitizerError(sorted(fatal, key=lambda finding: finding.severity))

    def fatal(self, finding: Finding) -> SanitizerError:
        """The error to raise where there is no going on in any mode, as when the device hangs."""
        self._remember(finding := finding.placed())
        if run := reporter.current:
            run.tell(finding, self._number, raised=True)
        return SanitizerError([finding])

    def _remember(self, finding: Finding) -> bool:
        """Whether it is the first of its rule."""
        with self.observers.watching(
            "finding", finding.rule, severity=finding.severity, message=finding.message
        ):
            pass
        with self._lock:
            kept = self._by_rule.setdefault(finding.rule, {})
            first = not kept
            if len(kept) < reporter.KEPT_PER_RULE:
                kept[finding.key] = finding
            return first
