"""Kernels that are compiled for fixed shapes, and installed for a process.

They give the results of the general ones. So none is built here, and the timing model claims no
gain for them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

_use_process_isolation = True
"""Whether no other process meets this one's kernels."""


def _set_static_kernel_blacklist(names: Sequence[str]) -> None:
    """Names the operators that keep their general kernels, as all do here."""
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"Expected a list of operators' names, got {names!r}.")


def compile_static_kernel(collect: Callable[[], object], config: Mapping[str, Any]) -> None:
    """Runs `collect` once, as the compiler does to learn the shapes."""
    collect()


def uninstall_static_kernel() -> None:
    """None was installed."""
