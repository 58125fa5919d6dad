"""What becomes of findings: raised, logged or dropped, and remembered."""

import threading
from collections.abc import Iterable

from absl import logging

from sim_npu.device.activity import Observers
from sim_npu.errors import Finding, SanitizerError

_RAISES = {"raise": ("error",), "strict": ("error", "warning"), "warn": (), "off": ()}
MODES = tuple(_RAISES)

_KEPT_PER_RULE = 32
"""The bound is per rule, so that a warning at every step cannot crowd out a later error."""


class Sanitizer:
    def __init__(self, mode: str) -> None:
        self.mode = mode
        self.observers = Observers()
        self._by_rule: dict[str, dict[Finding, None]] = {}
        self._lock = threading.Lock()

    @property
    def mode(self) -> str:
        return self._mode

    @mode.setter
    def mode(self, mode: str) -> None:
        if mode not in MODES:
            raise ValueError(f"Unknown sanitize mode {mode!r}. Use one of: {', '.join(MODES)}.")
        self._mode = mode

    @property
    def findings(self) -> list[Finding]:
        with self._lock:
            return [finding for kept in self._by_rule.values() for finding in kept]

    def clear(self) -> None:
        with self._lock:
            self._by_rule.clear()

    def report(self, findings: Iterable[Finding]) -> None:
        """Remembers the findings, logs the first of each rule, and raises as the mode says."""
        if self.mode == "off":
            return
        fatal = []
        for finding in findings:
            first = self._remember(finding)
            with self.observers.watching(
                "finding", finding.rule, severity=finding.severity, message=finding.message
            ):
                pass
            if finding.severity in _RAISES[self.mode]:
                fatal.append(finding)
            elif first:
                logging.warning("%s", finding)
        if fatal:
            raise SanitizerError(sorted(fatal, key=lambda finding: finding.severity))

    def _remember(self, finding: Finding) -> bool:
        with self._lock:
            kept = self._by_rule.setdefault(finding.rule, {})
            first = not kept
            if len(kept) < _KEPT_PER_RULE:
                kept[finding] = None
            return first
