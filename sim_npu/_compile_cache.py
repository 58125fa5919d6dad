"""Keeps compiled programs between runs of the command or of `pytest --sim-npu`.

The library itself changes no setting.
"""

import os
from pathlib import Path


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
