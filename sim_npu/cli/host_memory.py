"""Refusing work that this machine has no memory for, before the system kills the process."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from absl import app

from sim_npu._units import format_bytes

_COPIES = 4
"""Inputs exist on the host, in transit and on the device; outputs and the reference add more."""

_STEP = 128
"""Probes grow by a whole page of tokens, so that paging does not disturb the slope."""


def capacity() -> float:
    """The machine's memory or the container's limit, in bytes; infinite if neither is known."""
    limits = [float("inf")]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(ValueError, OSError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def require(input_bytes: float) -> None:
    if input_bytes * _COPIES > capacity():
        raise app.UsageError(
            f"Inputs of about {format_bytes(input_bytes)} need "
            f"{format_bytes(input_bytes * _COPIES)} of host memory, and this machine has "
            f"{format_bytes(capacity())}. Use a smaller batch, context or cache."
        )


def estimate_inputs(
    generate: Callable[..., Mapping[str, np.ndarray]], sizes: Mapping[str, Any]
) -> float:
    """About how many bytes `generate(**sizes)` returns, extrapolated from a few small calls.

    It follows `lengths`, `q_lengths` and `blocks`, and gives 0 where it cannot tell.
    """
    base = {key: value for key, value in sizes.items() if key not in ("blocks", "table_width")}
    base["lengths"] = [_STEP]
    if "q_lengths" in base:
        base["q_lengths"] = 1

    def probe(**changes: Any) -> int:
        return sum(array.nbytes for array in generate(**base | changes).values())

    try:
        lengths = np.atleast_1d(sizes.get("lengths", 0)).astype(float)
        steps = np.ceil(lengths / _STEP)
        one, two, three = (probe(lengths=[_STEP * count]) for count in (1, 2, 3))
        square = max(three - 2 * two + one, 0) / 2  # A mask over the longest sequence.
        total = (two - one - 3 * square) * steps.sum() + square * steps.max() ** 2
        if "blocks" in sizes:
            total = max(total, (probe(blocks=3) - probe(blocks=2)) * float(sizes["blocks"]))
        queries = np.broadcast_to(sizes.get("q_lengths", 1), lengths.shape).astype(float)
        if queries.max() > 1:
            total += (probe(q_lengths=2) - one) * queries.sum()
    except (TypeError, ValueError, OverflowError):  # The real call says what is wrong, if anything.
        return 0
    return float(total)
