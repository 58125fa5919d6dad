"""Answers `ctypes.CDLL` for one library's name, with functions that are written in Python."""

import ctypes
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sim_npu.torch_backend import absent

Prototype = tuple[Callable[..., Any], Sequence[type]]
"""A function, and the C types of its parameters."""


class _Function:
    """Its arguments pass through a real C call, so they are converted by the caller's `argtypes`.

    The work is done after that, since an exception could not leave it.
    """

    argtypes: Sequence[type] | None = None
    restype: Any = ctypes.c_int
    errcheck: Callable[..., Any] | None = None

    def __init__(self, name: str, prototype: Prototype) -> None:
        self.__name__, (self._body, self._types) = name, prototype

    def __call__(self, *args: Any) -> Any:
        if len(args) != len(self._types):
            raise TypeError(f"{self.__name__} takes {len(self._types)} arguments, got {len(args)}.")
        received: list[Any] = []
        callee = ctypes.CFUNCTYPE(None, *self._types)(lambda *values: received.extend(values))
        entry = ctypes.cast(callee, ctypes.CFUNCTYPE(None))
        entry.argtypes = self.argtypes  # type: ignore[assignment]
        entry(*args)
        result = self._body(*received) or 0
        return self.errcheck(result, self, args) if self.errcheck else result


def stand_in(file: str, functions: Mapping[str, Prototype]) -> None:
    """For a library of that file name in any folder. Every other is loaded as before."""
    load = ctypes.CDLL.__init__

    class Library(ctypes.CDLL):
        def __getitem__(self, name: str) -> Any:
            known = functions.get(name)
            return _Function(name, known) if known else absent.function(name)

    @functools.wraps(load)
    def open_(self: ctypes.CDLL, name: Any, *args: Any, **kwargs: Any) -> None:
        if (
            isinstance(name, str | bytes | os.PathLike)
            and os.path.basename(os.fsdecode(name)) == file
        ):
            self.__class__, self._name, self._handle = Library, os.fsdecode(name), 0
        else:
            load(self, name, *args, **kwargs)

    ctypes.CDLL.__init__ = open_  # type: ignore[method-assign]
