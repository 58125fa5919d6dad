"""Changing PyTorch's C++ objects, where its Python API for devices offers no way."""

import atexit
import ctypes
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from sim_npu.torch_backend.internals import private

_HEADERS = Path(torch.__file__).parent / "include"
_WORD = ctypes.sizeof(ctypes.c_void_p)
_in_use: list[object] = []
"""What C++ points at. An exit handler cannot hold it: `multiprocessing` drops those in a child."""


def function(symbol: str) -> Any:
    """A C++ function of PyTorch's that takes nothing and returns an address."""
    found = ctypes.CDLL(private.LIBRARY_PATH)[symbol]
    found.restype = ctypes.c_void_p
    return found


def variable(symbol: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(private.LIBRARY_PATH), symbol))


def words(address: int, count: int) -> Any:
    return (ctypes.c_size_t * count).from_address(address)


def relabel(generator: torch.Generator, index: int) -> None:
    """Makes a CPU generator say that it is an npu's, so that the CPU's kernels refuse it."""
    fields = words(private.generator_address(generator), 16)
    keys = list(fields).index(private.CPU_KERNEL.raw_repr(), 3)  # Its device comes just before.
    fields[keys - 1] = index << 8 | private.DEVICE_TYPE


def _virtual_methods(header: str) -> list[str]:
    """Those that a header declares, in the order of their table, where a destructor has two."""
    text = re.sub(r"//.*|(?s:/\*.*?\*/)", "", (_HEADERS / header).read_text())
    names = re.findall(r"\bvirtual\b[^(;]*?(~?\w+)\(", text)
    return [each for name in names for each in [name] * (2 if name[0] == "~" else 1)]


def slots(headers: Sequence[str], *names: str) -> tuple[int, list[int]]:
    """The length of a class's table, and where these methods are. The base's header comes first."""
    methods = [method for header in headers for method in _virtual_methods(header)]
    return len(methods), [methods.index(name) for name in names]


def override(address: int, where: tuple[int, list[int]], *functions: Any) -> None:
    """Gives an object a copy of its table of methods with some replaced, until Python exits."""
    (length, places), pointer = where, words(address, 1)
    original = words(pointer[0] - 2 * _WORD, 2 + length)  # Two words of type come first.
    table = type(original)(*original)
    for place, each in zip(places, functions, strict=True):
        table[2 + place] = ctypes.cast(each, ctypes.c_void_p).value

    _in_use.append((table, functions))
    atexit.register(pointer.__setitem__, 0, pointer[0])
    pointer[0] = ctypes.addressof(table) + 2 * _WORD
