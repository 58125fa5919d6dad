"""Signals under `sim-npu exec`, which must end the program and still leave a summary."""

import _thread
import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any

SIGNALLED = 128  # A shell adds the signal's number to this.
TERMINATED = SIGNALLED + signal.SIGTERM
_GRACE_SECONDS = 10
_SET_PARENT_DEATH_SIGNAL = 1


def _terminate(*_: Any) -> None:
    for child in multiprocessing.active_children():  # Python would wait for them.
        child.terminate()
    raise SystemExit(TERMINATED)


def unwind_on_sigterm() -> None:
    """From now on SIGTERM raises `SystemExit`, and ends the process if that has not done so."""
    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def enforce() -> None:  # Python runs no handler while the main thread is stuck in C.
        with contextlib.suppress(OSError):
            while numbers := os.read(reader, 64):
                if signal.SIGTERM in numbers and signal.getsignal(signal.SIGTERM) is _terminate:
                    time.sleep(_GRACE_SECONDS)
                    os._exit(TERMINATED)

    forking = threading.local()

    def hold() -> None:  # Until a forked child has its own handling, it would lose the signal.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def undo() -> None:
        if signal.getsignal(signal.SIGTERM) is _terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (other := signal.set_wakeup_fd(-1)) != writer:
            signal.set_wakeup_fd(other)
        release()

    signal.signal(signal.SIGTERM, _terminate)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=undo)
    _thread.start_new_thread(enforce, ())  # Unlisted: a device counts threads to tell a hang.


def die_with_parent() -> None:
    """Killing `sim-npu exec` kills its script too, where the system can do so."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


class Forwarder(contextlib.ExitStack):
    """Passes on the signals that end a process, but for any that is ignored, as under `nohup`."""

    def __init__(self) -> None:
        super().__init__()
        self.received: list[int] = []
        self._child: subprocess.Popen[bytes] | None = None
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self.callback(signal.signal, number, signal.signal(number, self._forward))

    def _forward(self, number: int, _: Any) -> None:
        self.received.append(number)
        # A terminal tells the child itself.
        if self._child and (number != signal.SIGINT or not _in_foreground()):
            self._child.send_signal(number)

    def wait(self, child: subprocess.Popen[bytes]) -> int:
        """Its status, as a shell gives it."""
        self._child = child
        for number in self.received[:1]:
            child.send_signal(number)
        status = child.wait()
        return status if status >= 0 else SIGNALLED - status


def _in_foreground() -> bool:
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
