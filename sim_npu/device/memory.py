"""Accounting of device memory against the chip's capacity."""

import sys
import threading
import weakref
from types import FrameType
from typing import Any

from sim_npu.errors import AclStatus, LaunchError
from sim_npu.tensor import Buffer, align_up
from sim_npu.tensor.buffer import POISON

_OUR_FRAMES = ("sim_npu", "torch", "contextlib")


def readable_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} TiB"


def caller() -> str:
    """The file and line, outside this package and torch, that led here."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _OUR_FRAMES:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


class Memory:
    """Hands out buffers, and takes their bytes back when the last handle is dropped."""

    def __init__(self, capacity: int, jax_device: Any) -> None:
        self.capacity = capacity
        self.in_use = 0
        self.peak = 0
        self._jax_device = jax_device
        self._live: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._lock = threading.RLock()  # Reentrant: the collector may release while we allocate.

    def allocate(self, nbytes: int, *, fill: int = POISON) -> Buffer:
        """Reserves what ACL would: the size rounded up to 32 bytes, and 32 more."""
        if nbytes <= 0:
            message = f"Cannot allocate {nbytes} bytes. Use Tensor() for an absent tensor."
            raise LaunchError(message, AclStatus.ACL_ERROR_INVALID_PARAM, "runtime", "memory.size")
        origin = caller() if fill == POISON else ""
        reserved = align_up(nbytes, 32) + 32
        with self._lock:
            if self.in_use + reserved > self.capacity:
                raise LaunchError(
                    f"Out of device memory: asked for {readable_size(nbytes)} with "
                    f"{readable_size(self.in_use)} of {readable_size(self.capacity)} in use. "
                    "Drop tensors that are no longer needed, or choose a larger chip.",
                    AclStatus.ACL_ERROR_RT_MEMORY_ALLOCATION,
                    "runtime",
                    "memory.capacity",
                )
            self.in_use += reserved
            self.peak = max(self.peak, self.in_use)
            buffer = Buffer(nbytes, self._jax_device, fill=fill, origin=origin)
            self._live.add(buffer)
        weakref.finalize(buffer, self._release, reserved).atexit = False
        return buffer

    def wait(self) -> None:
        """Blocks until JAX has finished every write."""
        with self._lock:
            live = list(self._live)
        for buffer in live:
            buffer.wait()

    def _release(self, reserved: int) -> None:
        with self._lock:
            self.in_use -= reserved
