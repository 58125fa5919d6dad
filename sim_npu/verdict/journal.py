"""The files through which the processes of a run tell the first one what happens, as it happens.

Each record is one line, appended by one system call, so a process that is killed loses nothing.
"""

import contextlib
import json
import multiprocessing
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Process(NamedTuple):
    name: str
    pid: int

    def __str__(self) -> str:
        return f"{self.name if self.name.isprintable() else ascii(self.name)} (pid {self.pid})"


_ranks: dict[int, str] = {}


def name_rank(rank: int) -> None:
    """Adds a rank to this process's name, unless it has one."""
    _ranks.setdefault(os.getpid(), f", rank {rank}")


def _this_process() -> Process:
    name = multiprocessing.current_process().name
    if name == "MainProcess":
        name = os.path.basename(sys.argv[0]) if sys.argv else ""
        name = "python" if name[:1] in ("", "-") else name
    return Process(name + _ranks.get(os.getpid(), ""), os.getpid())


class Journal:
    """A writer that fails deletes the file, which needs no room, so the reader learns of it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._position = 0

    def write(self, *record: Any) -> bool:
        """Whether it was written. It is not once the run has ended."""
        # The first newline ends whatever a killed writer may have left.
        line = f"\n{json.dumps([*_this_process(), *record])}\n".encode()
        with contextlib.suppress(OSError):
            # Opened each time, as daemons close descriptors.
            file = os.open(self.path, os.O_WRONLY | os.O_APPEND)
            try:
                if os.write(file, line) == len(line):
                    return True
            finally:
                os.close(file)
        with contextlib.suppress(OSError):
            self.path.unlink()
        return False

    def read(self) -> Iterator[tuple[Process, list[Any]]]:
        """The records written since the last call. Raises `FileNotFoundError` if any is lost."""
        with self.path.open("rb") as file:
            file.seek(self._position)
            end = os.fstat(file.fileno()).st_size  # A child may be writing as fast as we read.
            while self._position < end and (line := file.readline()).endswith(b"\n"):
                self._position += len(line)
                if line.endswith(b"]\n"):
                    with contextlib.suppress(json.JSONDecodeError):
                        name, pid, *record = json.loads(line)
                        yield Process(name, pid), record
