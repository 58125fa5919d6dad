"""A last resort against compiled programs piling up, whichever kernels they belong to.

JAX keeps one for every shape that it has met. Each takes about a hundred memory mappings, and Linux
aborts a process at 65530.
"""

from pathlib import Path
from typing import Any

import jax
import jax.monitoring

MOST_MAPPINGS = 55_000
_CHECK_EVERY = 16
_MAPS = Path("/proc/self/maps")
_compiled = 0


def _count(event: str, duration_secs: float, **_: Any) -> None:
    global _compiled
    _compiled += event.endswith("backend_compile_duration")


def trim() -> None:
    global _compiled
    if _compiled >= _CHECK_EVERY:
        _compiled = 0
        if _MAPS.exists() and _MAPS.read_bytes().count(b"\n") > MOST_MAPPINGS:
            jax.clear_caches()


jax.monitoring.register_event_duration_secs_listener(_count)
