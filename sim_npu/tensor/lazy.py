"""Host memory that is taken from the machine only as it is written.

Zeros are an anonymous mapping. Poison is one small file of it, mapped again and again side by
side. Both are private, so a write copies its page and a forked child has memory of its own.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import tempfile
from typing import IO, Any

import numpy as np

from sim_npu.tensor.buffer import POISON

SMALLEST = 32 << 20  # Below this `malloc` reuses memory, which is ten times quicker to write.
_TILE = 16 << 20  # 64 GiB is then 4096 mappings, and Linux allows a process 65530.
_FIXED, _NORESERVE = 0x10, 0x4000 if sys.platform == "linux" else 0  # `mmap` lacks these names.


def is_worthwhile(nbytes: int) -> bool:
    return nbytes >= SMALLEST and os.name == "posix"


@functools.cache
def _system_mmap() -> Any:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
    function.restype = ctypes.c_void_p
    return function


@functools.cache
def _poison_tile() -> int:
    """The descriptor of a nameless file, which stays open for the rest of the process."""
    with _nameless_file() as file:
        file.write(bytes([POISON]) * _TILE)
        return os.dup(file.fileno())


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("sim-npu-poison"), "wb")
    return tempfile.TemporaryFile()


class LazyMemory:
    """`array` is flat bytes, zero at first. It may be larger than the machine's memory."""

    def __init__(self, nbytes: int) -> None:
        self._mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | _NORESERVE)
        self.array = np.frombuffer(self._mapping, np.uint8)
        self._address = self.array.ctypes.data
        self._keep_pages_small()

    def reset(self, start: int, stop: int, *, poison: bool) -> None:
        """Fills these bytes with poison or with zeros, and gives their pages back."""
        first, last = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if poison:
            for offset in range(first, last, _TILE):
                self._map(offset, min(_TILE, last - offset), 0, _poison_tile())
        elif first < last:
            self._map(first, last - first, mmap.MAP_ANON, -1)
            self._keep_pages_small()
        for edge in (self.array[start : min(first, stop)], self.array[max(start, last) : stop]):
            edge.fill(POISON if poison else 0)

    def _map(self, offset: int, nbytes: int, flags: int, file: int) -> None:
        address, access = self._address + offset, mmap.PROT_READ | mmap.PROT_WRITE
        flags |= mmap.MAP_PRIVATE | _FIXED | _NORESERVE
        if _system_mmap()(address, nbytes, access, flags, file, 0) != address:
            reason = os.strerror(ctypes.get_errno())
            raise MemoryError(f"The host cannot map {nbytes} bytes of device memory: {reason}.")

    def _keep_pages_small(self) -> None:
        """With transparent huge pages, each row that is written would take 2 MiB."""
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            with contextlib.suppress(OSError):  # A kernel that was built without them.
                self._mapping.madvise(mmap.MADV_NOHUGEPAGE)
