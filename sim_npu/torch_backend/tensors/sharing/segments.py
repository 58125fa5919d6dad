"""The file in which processes meet: one for each sender, with a segment for each allocation.

On Linux it has no name, so nothing outlasts the processes, and another one opens it through
`/proc`, which only the same user can. It is sparse, and takes memory only where it is written.
"""

import contextlib
import ctypes
import fcntl
import gc
import json
import os
import secrets
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from sim_npu.tensor import align_up
from sim_npu.tensor.buffer import POISON
from sim_npu.tensor.shadow import Mark

BLOCK = 1 << 18
"""Bytes are passed on in blocks of this size."""
NOTES = 1 << 22
"""The room for a segment's notes."""
_PREFIX = "sim-npu-ipc-"
_ENTRY = np.dtype([("version", np.int32), ("byte", np.int16), ("mark", np.int16)])
"""A block's. Version 0 is fresh poison. The others are `_MIXED`, or hold for each of its bytes."""
_MIXED, _FRESH = -1, [POISON, int(Mark.POISON)]
_PUNCH_HOLE = 3

Notes = dict[str, Any]


class File:
    """Its first byte is locked for each access, and the byte at each user's pid while it lives."""

    def __init__(self, descriptor: int, name: str, path: str) -> None:
        self.descriptor, self.name, self.path, self._end = descriptor, name, path, 0
        self._lock = threading.Lock()
        weakref.finalize(self, os.close, descriptor).atexit = False
        fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, os.getpid())

    @classmethod
    def create(cls) -> Self:
        name = _PREFIX + secrets.token_hex(16)
        if hasattr(os, "memfd_create"):
            os.fchmod(descriptor := os.memfd_create(name), 0o600)
            return cls(descriptor, name, f"/proc/{os.getpid()}/fd/{descriptor}")
        descriptor, path = tempfile.mkstemp(prefix=name)
        weakref.finalize(file := cls(descriptor, name, path), os.unlink, path)
        return file

    @classmethod
    def open(cls, name: str, path: str) -> Self:
        """Raises `OSError` if it is not there. The path may have come to stand for another file."""
        if not name.startswith(_PREFIX) or name not in os.path.realpath(path):
            raise FileNotFoundError(path)
        return cls(os.open(path, os.O_RDWR), name, path)

    def is_open_in(self, pid: int) -> bool:
        if pid == os.getpid():
            return True
        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, pid)
        except (BlockingIOError, PermissionError):
            return True
        fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1, pid)
        return False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        collecting = gc.isenabled()
        gc.disable()  # A tensor that is collected needs the lock too.
        try:
            with self._lock:
                fcntl.lockf(self.descriptor, fcntl.LOCK_EX, 1)
                try:
                    yield
                finally:
                    fcntl.lockf(self.descriptor, fcntl.LOCK_UN, 1)
        finally:
            if collecting:
                gc.enable()

    def add(self, nbytes: int) -> "Segment":
        with self.locked():
            segment = Segment(self, self._end, nbytes)
            self._end = segment.end
            os.ftruncate(self.descriptor, self._end)
        return segment

    def read(self, offset: int, count: int, dtype: Any = np.uint8) -> np.ndarray:
        data = os.pread(self.descriptor, count * np.dtype(dtype).itemsize, offset)
        return np.frombuffer(data, dtype)

    def write(self, offset: int, data: Any) -> None:
        left = memoryview(data).cast("B")
        while left:
            done = os.pwrite(self.descriptor, left, offset)
            left, offset = left[done:], offset + done


class Segment:
    """Notes in JSON, an entry for each block, the bytes, and a mark for each byte."""

    def __init__(self, file: File, offset: int, nbytes: int) -> None:
        self.file, self.offset, self.nbytes = file, offset, nbytes
        self.blocks, self._table = -(-nbytes // BLOCK), offset + 8 + NOTES
        data = align_up(self._table + self.blocks * _ENTRY.itemsize, BLOCK)
        self._planes = data, data + self.blocks * BLOCK
        self.end = data + 2 * self.blocks * BLOCK

    @contextlib.contextmanager
    def notes(self) -> Iterator[Notes]:
        """Locks it for the methods below. Emptying the notes frees it, and they stay empty."""
        file = self.file
        with file.locked():
            length = int(file.read(self.offset, 1, np.int64).sum())
            before = file.read(self.offset + 8, length).tobytes() or b"{}"
            yield (notes := json.loads(before))
            if (text := json.dumps(notes).encode()) != before:
                file.write(self.offset, np.int64(len(text)).tobytes() + text)
                if not notes and hasattr(os, "memfd_create"):
                    where = map(ctypes.c_int64, (self.offset, self.end - self.offset))
                    ctypes.CDLL(None).fallocate(file.descriptor, _PUNCH_HOLE, *where)

    def entries(self, first: int, count: int) -> np.ndarray:
        return self.file.read(self._table + first * _ENTRY.itemsize, count, _ENTRY)

    def load(self, block: int, nbytes: int) -> list[np.ndarray]:
        """Its bytes and their marks. Each is a single value if all are equal."""
        version, *values = self.entries(block, 1).item()
        return [
            self.file.read(plane + block * BLOCK, nbytes)
            if x == _MIXED
            else np.full(1, x, np.uint8)
            for plane, x in zip(self._planes, values if version else _FRESH, strict=True)
        ]

    def store(self, block: int, version: int, data: np.ndarray, marks: np.ndarray) -> int:
        """`marks` are for equal parts of the block. Returns the version that follows this one."""
        values = [
            int(x[0]) if x[0] == x[-1] and x.min() == x.max() else _MIXED for x in (data, marks)
        ]
        if not version and values == _FRESH:
            return 0
        for plane, value, x in zip(self._planes, values, (data, marks), strict=True):
            if value == _MIXED:
                whole = x if len(x) == len(data) else x.repeat(len(data) // len(x))
                self.file.write(plane + block * BLOCK, whole)
        entry = np.array((version + 1, *values), _ENTRY).tobytes()
        self.file.write(self._table + block * _ENTRY.itemsize, entry)
        return version + 1
