"""Streams: queues of work that run in order."""

import threading
from collections.abc import Callable


class Stream:
    """Runs tasks in the order submitted, one at a time on its device."""

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock

    def submit(self, task: Callable[[], None]) -> None:
        with self._lock:
            task()
