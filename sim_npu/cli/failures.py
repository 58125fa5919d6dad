"""From an exception to a message and an exit status."""

import os
import sys
import traceback
from dataclasses import asdict
from typing import Any

from absl import app

from sim_npu.cli.output import Console, print_json
from sim_npu.errors import LaunchError, NpuError, SanitizerError

FAILED, USAGE = 1, 2
INTERRUPTED, BROKEN_PIPE = 130, 141  # As a shell reports SIGINT and SIGPIPE.


def _classify(error: BaseException) -> tuple[int, str]:
    match error:
        case KeyboardInterrupt():
            return INTERRUPTED, "Interrupted."
        case NpuError():
            return FAILED, str(error)
        case OSError(filename=name) if name is not None:
            return USAGE, f"{name}: {error.strerror}."
        case app.UsageError() | ValueError() | OSError():
            return USAGE, str(error)
        case MemoryError():
            return USAGE, "This machine ran out of memory. Use smaller sizes."
    return FAILED, f"Unexpected {type(error).__name__}: {error}. --debug shows where."


def as_dict(error: BaseException) -> dict[str, Any]:
    """A failure as JSON holds it. Notes added to the exception end its message."""
    message = "\n".join([_classify(error)[1], *getattr(error, "__notes__", ())])
    fields: dict[str, Any] = {"type": type(error).__name__, "message": message}
    if isinstance(error, LaunchError):
        fields |= {"status": error.status.name, "phase": error.phase, "rule": error.rule}
    if isinstance(error, SanitizerError):
        fields["findings"] = [asdict(finding) for finding in error.findings]
    return fields


def report(error: BaseException, *, as_json: bool, debug: bool = False) -> int:
    """Tells standard error, and with `as_json` standard output too. Returns the exit status."""
    console, fields = Console(stderr=True), as_dict(error)
    if debug:
        console.line("".join(traceback.format_exception(error)))
    console.line(f"sim-npu: {fields['message']}", "red")
    if as_json:
        print_json({"ok": False, "error": fields})
    return _classify(error)[0]


def broken_pipe() -> int:
    """The reader has gone. Keeps Python's last flush from complaining of it."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return BROKEN_PIPE


def unwritable_output(error: OSError) -> int:
    broken_pipe()
    Console(stderr=True).line(f"sim-npu: standard output: {error.strerror}.", "red")
    return USAGE
