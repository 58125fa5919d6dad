"""Asks in processes of their own, so that a hang or a crash is an answer like any other."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, NoReturn

from sim_npu.probe.script.outcomes import (
    CRASH,
    HANG,
    NOT_ASKED,
    VALUE,
    Answer,
    answer,
    start_device,
    told,
)

STOPPING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
GRACE_SECONDS = 10
"""For a rank whose peer has failed, and for a killed process to go."""


def save(path: Path, value: Any) -> None:
    """Whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with open(draft, "w", encoding="utf-8") as file:
            file.write(json.dumps(value, indent=1, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Rank:
    """A forked process in a group of its own. It tells of its progress through files."""

    def __init__(self, number: int, folder: Path) -> None:
        self.number, self.folder, self.pid = number, folder, 0
        self.ready, self.result = folder / f"ready-{number}", folder / f"answer-{number}"
        self.status: int | None = None

    def start(self, ask: Callable[[], Any], ranks: int, seconds: float, verbose: bool) -> None:
        sys.stdout.flush()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)  # Until it can be stopped.
        try:
            self.pid = os.fork()
            if not self.pid:
                self._live(ask, ranks, seconds, verbose)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _live(self, ask: Callable[[], Any], ranks: int, seconds: float, verbose: bool) -> NoReturn:
        try:
            os.setsid()
            for number in (*STOPPING, signal.SIGALRM):
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)
            signal.alarm(math.ceil(2 * seconds) + GRACE_SECONDS)  # In case its parent is killed.
            os.chdir(self.folder)  # CANN leaves files where it runs.
            for descriptor in (0,) if verbose else (0, 1, 2):
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            result = answer(lambda: start_device(self.number, ranks, self.folder))
            if result["kind"] == VALUE:
                self.ready.touch()
                result = answer(ask)
            save(self.result, result)
            while True:  # Its peer may still need it.
                signal.pause()
        finally:
            os._exit(1)

    def has_ended(self) -> bool:
        if self.status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.status = status if pid else None
        return self.status is not None

    def outcome(self) -> Answer | None:
        """`None` while it is at work."""
        ended = self.has_ended()
        if self.result.exists():
            return json.loads(self.result.read_text())
        if not ended:
            return None
        status = self.status or 0
        if os.WIFSIGNALED(status):
            return told(CRASH, f"the process was ended by signal {os.WTERMSIG(status)}")
        return told(CRASH, f"the process exited with status {os.WEXITSTATUS(status)}")

    def kill(self) -> None:
        """With all that it has started."""
        if self.pid and self.status is None:
            os.kill(self.pid, signal.SIGKILL)  # It may not have made its group yet.
        if self.pid:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)


def wait_for(condition: Callable[[], Any], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def watch(ranks: list[Rank], seconds: float) -> Answer:
    """The first failure, or else the first rank's value. Starting has a time limit of its own."""

    def failures() -> list[Answer]:
        outcomes = (rank.outcome() for rank in ranks)
        return [each for each in outcomes if each and each["kind"] != VALUE]

    def started() -> bool:
        return all(rank.ready.exists() for rank in ranks)

    def finished() -> bool:
        return all(rank.outcome() for rank in ranks)

    wait_for(lambda: failures() or started(), seconds)
    if any(rank.ready.exists() and rank.outcome() for rank in ranks):  # One has raced ahead.
        wait_for(started, GRACE_SECONDS)
    if not started():
        why = failures()[0]["text"] if failures() else f"no sign of life in {seconds:g} seconds"
        return told(NOT_ASKED, f"the device did not start: {why}")
    wait_for(lambda: failures() or finished(), seconds)
    failed = failures()
    if failed:
        wait_for(finished, min(seconds, GRACE_SECONDS))
        return failed[0]
    value = ranks[0].outcome()
    return value if value and finished() else told(HANG, f"no answer in {seconds:g} seconds")


def ask_apart(ask: Callable[[], Any], devices: int, seconds: float, verbose: bool) -> Answer:
    with tempfile.TemporaryDirectory(prefix="npu-probe-") as folder:
        ranks = [Rank(number, Path(folder)) for number in range(devices)]
        try:
            for rank in ranks:
                rank.start(ask, devices, seconds, verbose)
            return watch(ranks, seconds)
        finally:
            for rank in ranks:
                rank.kill()
            wait_for(lambda: all(rank.has_ended() for rank in ranks if rank.pid), GRACE_SECONDS)
