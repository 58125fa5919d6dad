"""Scopes that mark which of a graph's kernels may be fused into one. None is fused here."""

import collections
import weakref

from sim_npu.device import Recording
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.refusals import UNPAIRED_SCOPE
from sim_npu.verdict.callers import caller

_Open = dict[str | None, list[str]]
"""Where the open scopes of each name began."""


class _Scopes(backend.State):
    def __init__(self) -> None:
        self.eager: _Open = collections.defaultdict(list)
        self.captured = weakref.WeakKeyDictionary[Recording, _Open]()


def _places(call: str, name: str | None) -> list[str]:
    if not isinstance(name, str | None):
        raise TypeError(f"{call}: expected a scope's name or None, got {name!r}.")
    scopes, recording = backend.state(_Scopes), backend.stream().recording
    if recording is None:
        return scopes.eager[name]
    return scopes.captured.setdefault(recording, collections.defaultdict(list))[name]


def super_kernel_scope_begin(scope_name: str | None = None) -> None:
    """A scope without a name holds the kernels that are to be left alone."""
    _places("super_kernel_scope_begin", scope_name).append(caller())


def super_kernel_scope_end(scope_name: str | None = None) -> None:
    if not (places := _places(call := "super_kernel_scope_end", scope_name)):
        raise UNPAIRED_SCOPE.error(f"{call}: expected an open scope {scope_name!r}, and found none")
    places.pop()


def check_closed(recording: Recording) -> None:
    for name, places in backend.state(_Scopes).captured.get(recording, {}).items():
        if places:
            problem = f"the scope {name!r} begins at {places[-1]} and does not end in the graph"
            raise UNPAIRED_SCOPE.error(f"super_kernel_optimize: {problem}")
