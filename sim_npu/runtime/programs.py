"""Bounding the compiled programs that a long run keeps.

JAX keeps one for every shape that it has met. Each takes about a hundred memory mappings, and Linux
aborts a process at 65530.
"""

from typing import Any

import jax
import jax.monitoring

MOST_PROGRAMS = 320
_compiled = 0


def _count(event: str, duration_secs: float, **_: Any) -> None:
    global _compiled
    _compiled += event.endswith("backend_compile_duration")


def trim() -> None:
    """Drops them all once there are too many. Those still in use are compiled or loaded again."""
    global _compiled
    if _compiled > MOST_PROGRAMS:
        _compiled = 0
        jax.clear_caches()


jax.monitoring.register_event_duration_secs_listener(_count)
