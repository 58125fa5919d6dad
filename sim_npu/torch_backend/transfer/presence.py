"""Which of a run's processes listen for Mooncake, and which of those have been killed.

Each holds a lock on a file in the run's folder, and removes the file if it exits in good order.
"""

import contextlib
import fcntl
import os
import signal
import struct
from multiprocessing.util import Finalize
from pathlib import Path
from typing import NamedTuple

from sim_npu.verdict import reporter

_SUFFIX = ".peer"
_LOCK = struct.Struct("hhqqi4x")


def announce() -> None:
    if run := reporter.current:
        with contextlib.suppress(OSError):  # It has been announced, or the run's folder has gone.
            path = run.folder / f"{os.getpid()}{_SUFFIX}"
            fcntl.lockf(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), fcntl.LOCK_EX)
            Finalize(None, path.unlink, kwargs={"missing_ok": True}, exitpriority=0)


class Peers(NamedTuple):
    """Process ids."""

    alive: list[int]
    killed: list[int]


def look(folder: Path) -> Peers:
    peers = Peers([], [])
    for path in sorted(folder.glob(f"*{_SUFFIX}")):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            asking = _LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
            kind, *_, holder = _LOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, asking))
            if kind == fcntl.F_UNLCK:
                peers.killed.append(int(path.stem))
            elif holder > 0:  # As we number it. In a namespace of its own it has another id.
                peers.alive.append(holder)
    return peers


def kill_all(folder: Path) -> None:
    for pid in look(folder).alive:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
