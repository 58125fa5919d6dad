"""What becomes of findings: raised, logged or dropped, and remembered."""

import threading
from collections.abc import Iterable

from absl import logging

from sim_npu._forks import freed_in_child
from sim_npu.device.activity import Observers
from sim_npu.errors import Finding, SanitizerError

_RAISES = {"raise": ("error",), "strict": ("error", "warning"), "warn": (), "off": ()}
MODES = tuple(_RAISES)

KEPT_PER_RULE = 32
"""The bound is per rule, so that a warning at every step cannot crowd out a later error."""


class Listener:
    """Told of findings alone. Unlike an observer, it adds nothing to the cost of a launch."""

    def found(self, finding: Finding, raised: bool) -> None:
        pass

    def cleared(self) -> None:
        pass


class Sanitizer:
    def __init__(self, mode: str) -> None:
        self.mode = mode
        self.observers = Observers()
        self.listener = Listener()
        self._by_rule: dict[str, dict[Finding, None]] = {}
        self._lock = freed_in_child(threading.Lock())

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
        self.listener.cleared()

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
            raised = finding.severity in _RAISES[self.mode]
            self.listener.found(finding, raised)
            if raised:
                fatal.append(finding)
            elif first:
                logging.warning("%s", finding)
        if fatal:
            raise SanitizerError(sorted(fatal, key=lambda finding: finding.severity))

    def fatal(self, finding: Finding) -> SanitizerError:
        """The error to raise where there is no going on in any mode, as when the device hangs."""
        self._remember(finding)
        self.listener.found(finding, True)
        return SanitizerError([finding])

    def _remember(self, finding: Finding) -> bool:
        with self._lock:
            kept = self._by_rule.setdefault(finding.rule, {})
            first = not kept
            if len(kept) < KEPT_PER_RULE:
                kept[finding] = None
            return first
