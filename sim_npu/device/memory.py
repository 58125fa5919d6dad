"""Accounting of device memory against the chip's capacity."""

import sys
import threading
import weakref
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, TypeVar

from sim_npu._forks import freed_in_child
from sim_npu._units import format_bytes
from sim_npu.device.refusals import CAPACITY, EMPTY, FREE_FOREIGN, FREE_NULL
from sim_npu.device.scheduler import Scheduler
from sim_npu.errors import Check, LaunchError
from sim_npu.tensor import Buffer, align_up
from sim_npu.tensor.buffer import POISON

DOUBLE_FREE = Check("memory.double-free", "error", "A buffer is freed twice.", "Free it once.")
_B = TypeVar("_B", bound=Buffer)
_OUR_FRAMES = ("sim_npu", "torch", "triton", "contextlib")


def caller() -> str:
    """The file and line, outside this package and torch, that led here."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _OUR_FRAMES:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def _reserved(nbytes: int) -> int:
    return align_up(nbytes, 32) + 32


class Memory:
    """Hands out buffers, and takes their bytes back when one is freed or its last handle dropped.

    `in_use` and `peak` are in bytes, out of `capacity`.
    """

    exhausted: type[LaunchError] = LaunchError
    """What a full device raises. A front end may put a subclass here that its users catch."""

    def __init__(self, capacity: int, jax_device: Any, scheduler: Scheduler) -> None:
        self.capacity = capacity
        self.in_use = 0
        self.peak = 0
        self._jax_device, self._scheduler = jax_device, scheduler
        self._releases: dict[int, weakref.finalize] = {}
        # Reentrant: the collector may release while we allocate.
        self._lock = freed_in_child(threading.RLock())

    def allocate(self, nbytes: int, *, fill: int = POISON) -> Buffer:
        origin = caller() if fill == POISON else ""
        return self.adopt(Buffer(nbytes, self._jax_device, fill=fill, origin=origin))

    def adopt(self, buffer: _B) -> _B:
        """Reserves for `buffer` what ACL would: its size rounded up to 32 bytes, and 32 more."""
        if buffer.nbytes <= 0:
            raise EMPTY.error(f"Cannot allocate {buffer.nbytes} bytes")
        reserved = _reserved(buffer.nbytes)
        with self._lock:
            self.check_room(buffer.nbytes)
            self._count("allocate", reserved)
            release = weakref.finalize(buffer, self._release, buffer.address, reserved)
            release.atexit = False
            self._releases[buffer.address] = release
        buffer.owner, buffer.host_read = self, self._host_read
        return buffer

    def check_room(self, nbytes: int) -> None:
        if self.in_use + _reserved(nbytes) > self.capacity:
            message = (
                f"Out of device memory: asked for {format_bytes(nbytes)} with "
                f"{format_bytes(self.in_use)} of {format_bytes(self.capacity)} in use. "
                f"{CAPACITY.fix}"
            )
            raise self.exhausted(message, CAPACITY.status, CAPACITY.phase, CAPACITY.name)

    def free(self, buffer: Buffer | None) -> None:
        if buffer is None:
            raise FREE_NULL.error("Cannot free a tensor that has no device buffer")
        if buffer.freed_at is not None:
            problem = f"A buffer is freed at {caller()}, but was at {buffer.freed_at}"
            return self._scheduler.sanitizer.report([DOUBLE_FREE.finding(problem)])
        if buffer.address not in self._releases:
            raise FREE_FOREIGN.error("Cannot free a buffer that this device did not allocate")
        buffer.freed_at = caller()
        buffer.poison()
        self._releases[buffer.address]()

    def buffers(self) -> list[Buffer]:
        """Every allocation that is alive."""
        with self._lock:
            return [held[0] for each in self._releases.copy().values() if (held := each.peek())]

    def reset_peak(self) -> None:
        self.peak = self.in_use

    def _host_read(self, buffer: Buffer, nbytes: int) -> AbstractContextManager[None]:
        return self._scheduler.blocking_copy("device to host", nbytes, buffer)

    def _release(self, address: int, reserved: int) -> None:
        with self._lock:
            del self._releases[address]
            self._count("free", -reserved)

    def _count(self, name: str, change: int) -> None:
        self.in_use += change  # With no call in between, at which the collector could release.
        self.peak = max(self.peak, self.in_use)
        if observers := self._scheduler.observers:
            with observers.watching("memory", name, bytes=abs(change), in_use=self.in_use):
                pass
