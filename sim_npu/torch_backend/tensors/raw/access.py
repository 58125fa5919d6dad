"""The process's own bytes, by address. Ask `reachable` first: a wrong one ends the process."""

import bisect
import ctypes
import functools
import mmap
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from sim_npu.tensor.buffer import POISON

_CHUNK = 1 << 18
_SHORT, _POPULATE_READ, _POPULATE_WRITE = 64 << 20, 22, 23
_MAPS = Path("/proc/self/maps")
_EVERYTHING = memoryview((ctypes.c_char * (1 << 62)).from_address(0)).cast("B")
"""Slicing this is the quickest way to a buffer at an address."""


def reachable(starts: np.ndarray, stops: np.ndarray, *, writes: bool = False) -> np.ndarray:
    """Which of these spans the process may read, or write. Only Linux can tell."""
    good = (starts > 0) & (stops > starts)
    if not _MAPS.exists():
        return good
    if len(starts) == 1 and good[0] and _is_at_hand(int(starts[0]), int(stops[0]), writes):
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


def _is_at_hand(start: int, stop: int, writes: bool) -> bool:
    """Has the kernel bring a short span's pages in, which it does only if they may be used.

    This spares listing every mapping. Older kernels always refuse.
    """
    first, advice = start - start % mmap.PAGESIZE, _POPULATE_WRITE if writes else _POPULATE_READ
    return stop - start <= _SHORT and not _madvise()(first, stop - first, advice)


@functools.cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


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


def is_poison(starts: np.ndarray, stops: np.ndarray) -> bool:
    spans = zip(starts.tolist(), stops.tolist(), strict=True)
    return all(np.min(_EVERYTHING[start:stop]) == POISON for start, stop in spans)


def digests(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    spans = zip(starts.tolist(), stops.tolist(), strict=True)
    return np.array([zlib.crc32(_EVERYTHING[start:stop]) for start, stop in spans], np.int64)
