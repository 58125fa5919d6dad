"""Triton-Ascend's stand-in: upstream Triton, with a back end that compiles for this machine.

This module imports neither Triton nor torch. The others are imported once Triton has been.
"""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend.internals import tracing

__all__ = ["install"]

_OLDEST = (3, 6)
_Change = Callable[[ModuleType], None]


@functools.cache
def install() -> None:
    """Makes Triton stand for Triton-Ascend: now if it is imported, or else as soon as it is."""
    changes: dict[str, _Change] = {"triton": _extend, **tracing.CHANGES}
    for name, change in changes.items():
        if module := sys.modules.get(name):
            change(module)
    sys.meta_path.insert(0, _AfterImport(changes))


class _AfterImport(importlib.abc.MetaPathFinder):
    """Lets the other finders find a module, and changes it when it has run."""

    def __init__(self, changes: dict[str, _Change]) -> None:
        self._changes, self._searching = changes, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in self._changes or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self._changes[name])
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, change: _Change) -> None:
        super().__init__(name, path)
        self._change = change

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self._change(module)


@functools.cache
def _extend(triton: Any) -> None:
    """An unusable Triton fails at a launch, not here: torch imports it for reasons of its own."""
    version = str(getattr(triton, "__version__", "0"))
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        return _refuse(triton, version, "it is too old")
    try:
        _drop_placeholders()
        from sim_npu.torch_backend.triton import uninterpreted

        uninterpreted.install()  # The others build on the functions of `tl`.
        from sim_npu.torch_backend.triton import (
            autotuning,
            dialect,
            driver,
            launch,
            modules,
            options,
        )

        for part in (dialect, options, launch, autotuning, driver, modules):
            part.install()
    except (ImportError, AttributeError) as error:
        _refuse(triton, version, f"its internals are not as expected ({error})")


def _drop_placeholders() -> None:
    """A client may put empty modules where Triton-Ascend has none, but upstream needs its own."""
    for name, module in sys.modules.copy().items():
        if name.startswith("triton.experimental") and module and module.__spec__ is None:
            del sys.modules[name]


def _refuse(triton: Any, version: str, reason: str) -> None:
    def run(*_: Any, **__: Any) -> None:
        raise UnsupportedError(
            f"Cannot run kernels with Triton {version}: {reason}. Install sim-npu's triton extra."
        )

    if hasattr(triton, "JITFunction"):
        triton.JITFunction.run = run
