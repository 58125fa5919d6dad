"""The process's own bytes, by address. Ask `reachable` first: a wrong one ends the process."""

import bisect
import ctypes
import functools
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from sim_npu.tensor.buffer import POISON

_CHUNK = 1 << 18
_MAPS = Path("/proc/self/maps")
_EVERYTHING = memoryview((ctypes.c_char * (1 << 62)).from_address(0)).cast("B")
"""Slicing this is the quickest way to a buffer at an address."""


def reachable(starts: np.ndarray, stops: np.ndarray, *, writes: bool = False) -> np.ndarray:
    """Which of these spans the process may read, or write. Only Linux can tell."""
    good = (starts > 0) & (stops > starts)
    if not _MAPS.exists():
        return good
    lines, rights = _MAPS.read_bytes().splitlines(), b"rw" if writes else b"r"

    def field(line: bytes, which: int) -> int:
        return int(line.partition(b" ")[0].split(b"-")[which], 16)

    left = np.flatnonzero(good)
    while len(left):
        first = end = int(starts[left].min())
        wanted = int(stops[left].max())
        at = bisect.bisect_right(lines, first, key=lambda line: field(line, 1))
        while end < wanted and at < len(lines) and field(lines[at], 0) <= end:
            if not lines[at].split()[1].startswith(rights):
                break
            end, at = field(lines[at], 1), at + 1
        judged = starts[left] <= end
        good[left[judged]] = stops[left[judged]] <= end
        left = left[~judged]
    return good


@functools.cache
def _memcmp() -> Any:
    function = ctypes.CDLL(None).memcmp
    function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
    return function


def move(targets: np.ndarray, sources: np.ndarray, sizes: np.ndarray, *, thrifty: bool) -> None:
    """If `thrifty`, what is already equal is not written, so that untouched pages stay free."""
    for to, at, size in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        if not thrifty:
            _EVERYTHING[to : to + size] = _EVERYTHING[at : at + size]
            continue
        for done in range(0, size, _CHUNK):
            if _memcmp()(*(chunk := (to + done, at + done, min(_CHUNK, size - done)))):
                ctypes.memmove(*chunk)


def poison(starts: np.ndarray, stops: np.ndarray) -> None:
    for start, size in zip(starts.tolist(), (stops - starts).tolist(), strict=True):
        ctypes.memset(start, POISON, size)


def digests(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    spans = zip(starts.tolist(), stops.tolist(), strict=True)
    return np.array([zlib.crc32(_EVERYTHING[start:stop]) for start, stop in spans], np.int64)
