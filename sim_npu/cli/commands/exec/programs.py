"""What `sim-npu exec` runs: a script or a module in this process, or a command in another."""

import atexit
import contextlib
import importlib.util
import logging
import os
import runpy
import shutil
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

from absl import app
from absl.logging import get_absl_handler

from sim_npu.cli import failures
from sim_npu.cli.commands.exec import signals


class Ending(NamedTuple):
    status: int
    error: BaseException | None = None
    """What a script or a module died of."""
    pid: int | None = None
    """A command's process."""


@dataclass(frozen=True)
class Program:
    kind: Literal["script", "module", "command"]
    argv: tuple[str, ...]

    @classmethod
    def from_operands(cls, operands: Sequence[str]) -> Self:
        if tuple(operands) in ((), ("-m",)):
            raise app.UsageError(
                "exec takes a script, -m MODULE or a command, as in sim-npu exec script.py."
            )
        name, *rest = operands
        if name == "-m":
            with _as_main(rest, os.getcwd()):
                package = rest[0].partition(".")[0]
                if not package or not (package in sys.modules or importlib.util.find_spec(package)):
                    raise app.UsageError(f"There is no module named {rest[0]!r}.")
            return cls("module", tuple(rest))
        if not name.endswith(".py") and (command := _find_command(name)):
            return cls("command", (command, *rest))
        if not (name.endswith(".py") or os.sep in name or os.path.exists(name)):
            raise app.UsageError(f"There is no script or command named {name!r}.")
        Path(name).open("rb").close()
        return cls("script", tuple(operands))

    def run(self, *, last: bool) -> Ending:
        """If it is the `last` thing this process runs, its threads and exit handlers finish too."""
        if self.kind == "command":
            return _run_command(self.argv)
        first, name = os.getpid(), self.argv[0]
        folder = os.getcwd() if self.kind == "module" else str(Path(name).resolve().parent)
        logging.root.removeHandler(get_absl_handler())  # Logging is the program's to configure.
        if last:
            signals.unwind_on_sigterm()
        with _as_main(self.argv, folder):
            ending = _ending_of(self._interpret)
            if os.getpid() != first:  # A forked child has reached the end, and has no summary.
                raise SystemExit(ending.status)
            if last and ending.status != signals.TERMINATED:
                # The interpreter's own steps. They wait for children, which may still report.
                waited = _ending_of(threading._shutdown)  # type: ignore[attr-defined]
                if waited.status != signals.TERMINATED:
                    atexit._run_exitfuncs()
                return ending if ending.status else waited
        return ending

    def _interpret(self) -> None:
        if self.kind == "module":
            runpy.run_module(self.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(self.argv[0]), run_name="__main__")


def _find_command(name: str) -> str | None:
    """A file that is here beats the PATH, and the environment need not have been activated."""
    if not os.path.isfile(name):
        return shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)
    with open(name, "rb") as file:
        start = file.readline(256)
    # A console script lies beside the interpreter that it needs.
    is_ours = b"python" in start and not Path(name).absolute().with_name("python").exists()
    is_program = b"\0" in start or (start.startswith(b"#!") and not is_ours)
    return os.path.abspath(name) if is_program else None


def _ending_of(code: Callable[[], object]) -> Ending:
    """Runs Python code, and treats its end as the interpreter would."""
    try:
        code()
    except SystemExit as request:
        if isinstance(request.code, int | None):
            return Ending(int(request.code or 0))
        print(request.code, file=sys.stderr)
        return Ending(failures.FAILED)
    except BrokenPipeError:
        raise
    except KeyboardInterrupt as interrupt:
        return Ending(failures.report(interrupt, as_json=False), interrupt)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return Ending(failures.FAILED, error)
    return Ending(0)


def _run_command(argv: Sequence[str]) -> Ending:
    child = subprocess.Popen(argv, close_fds=False)
    with signals.forwarded_to(child):
        status = child.wait()
    return Ending(status if status >= 0 else signals.SIGNALLED - status, pid=child.pid)


@contextlib.contextmanager
def _as_main(argv: Sequence[str], folder: str) -> Iterator[None]:
    """The program's own arguments and import path."""
    before = sys.argv, sys.path[:]
    sys.argv = list(argv)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.argv, sys.path[:] = before
