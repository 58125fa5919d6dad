"""Timing several contenders in turns, so that a drifting machine treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

Contender = Callable[[], object]
"""Does the work once, and returns when it is done."""

_SETTLE_SECONDS = 0.15
"""BLAS and OpenMP threads spin for a while after their work, which would slow the next in turn."""
_TURN_SECONDS = 0.1


def interleave(
    contenders: Mapping[str, Contender],
    rounds: int = 5,
    *,
    warm_up: bool = True,
    summary: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """The seconds a call for each contender: the `summary` of its turns."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for contender in contenders.values() if warm_up else ():
        contender()
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(_SETTLE_SECONDS)
            samples[name].append(statistics.median(_turn(contender)))
    return {name: summary(times) for name, times in samples.items()}


def _turn(contender: Contender) -> list[float]:
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        start = time.perf_counter()
        contender()
        times.append(time.perf_counter() - start)
    return times
