"""What a verdict is made of."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

from sim_npu.verdict.callers import culprit

Severity = Literal["error", "warning", "unsupported", "absent"]


@dataclass(frozen=True)
class Finding:
    """Something that the device accepts in silence and the caller cannot have meant.

    After an `"error"` the result is undefined, or the device may hang. After a `"warning"` the
    result is the device's own, or correct programs do the same. A run's verdict also has an
    `"unsupported"` one for each `UnsupportedError`, and an `"absent"` one for each name that was
    looked for in vain. `file` and `line` are the caller's.
    """

    rule: str
    severity: Severity
    message: str
    file: str | None = field(default=None, compare=False)
    line: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}"
        start = f"{place}: " if self.file and place not in self.message else ""
        return f"{start}{self.message} [{self.severity}: {self.rule}]"

    @property
    def key(self) -> tuple[object, ...]:
        """The same mistake on another line is another finding."""
        return self, self.file, self.line

    def placed(self, at: str = "") -> Self:
        """Unless it has a place, it gets `at`, as `caller()` gives it, or else the present one."""
        if self.file:
            return self
        file, _, line = (at or culprit()).rpartition(":")
        return replace(self, file=file, line=int(line)) if file and line.isdecimal() else self
