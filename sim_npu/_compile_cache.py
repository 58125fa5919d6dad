"""Keeps compiled programs between runs of the command or of `pytest --sim-npu`.

The library itself changes no setting.
"""

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

_DAMAGED = re.compile(r"Error reading persistent compilation cache entry for '([\w<>.-]+)'")


def enable() -> None:
    """Points JAX, before it is imported, at a folder under the user's cache directory.

    JAX's own variables win: `JAX_COMPILATION_CACHE_DIR` moves the cache, and
    `JAX_ENABLE_COMPILATION_CACHE=false` turns it off. Without a writable folder there is none.
    """
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sim-npu")
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds code that we run.
        except (OSError, RuntimeError):
            return
        if not os.access(folder, os.W_OK):
            return
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    _heal_on_warning(Path(os.environ["JAX_COMPILATION_CACHE_DIR"]))


def _heal_on_warning(folder: Path) -> None:
    """JAX warns of a damaged entry and compiles afresh, but would never replace the file."""
    show = warnings.showwarning

    def heal(message: Any, *details: Any, **more: Any) -> None:
        if damaged := _DAMAGED.match(str(message)):
            with contextlib.suppress(OSError):
                for entry in folder.glob(f"{damaged[1]}-*-cache"):
                    entry.unlink(missing_ok=True)
                return
        show(message, *details, **more)

    warnings.showwarning = heal
