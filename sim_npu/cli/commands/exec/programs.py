"""What `sim-npu exec` runs: a script, a module or a command, each in a process of its own."""

import importlib.machinery
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from absl import app

from sim_npu import _compile_cache, _loopback
from sim_npu.torch_backend.processes.startup import HEAD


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
            if not _is_importable(rest[0].partition(".")[0]):
                raise app.UsageError(f"There is no module named {rest[0]!r}.")
            return cls("module", tuple(rest))
        if not name.endswith(".py") and (command := _find_command(name)):
            return cls("command", (command, *rest))
        if not (name.endswith(".py") or os.sep in name or os.path.exists(name)):
            raise app.UsageError(f"There is no script or command named {name!r}.")
        Path(name).open("rb").close()
        return cls("script", tuple(operands))

    def start(
        self, plugins: Sequence[str], *, stdout: int | None, loopback: bool
    ) -> AbstractContextManager[subprocess.Popen[bytes]]:
        """A script or a module gets the stand-in and the `plugins` before its first line."""
        argv, environment = list(self.argv), dict(os.environ)
        if self.kind != "command":
            argv = [sys.executable, "-m" if self.kind == "module" else "--", *argv]
            environment[HEAD] = json.dumps(plugins)
        if loopback:
            return _loopback.start(argv, env=environment | _compile_cache.vouchers(), stdout=stdout)
        return nullcontext(subprocess.Popen(argv, env=environment, stdout=stdout, close_fds=False))


def _is_importable(package: str) -> bool:
    here = importlib.machinery.PathFinder.find_spec(package, [os.getcwd()])
    return bool(package and (here or package in sys.modules or importlib.util.find_spec(package)))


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
