"""What every transfer does on the side that asks for it."""

import itertools
import os
from collections.abc import Sequence

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.transfer import checks
from sim_npu.torch_backend.transfer.regions import Regions, Run, outruns

FAIL = "SIM_NPU_FAIL_TRANSFER"


class _Count(backend.State):
    def __init__(self) -> None:
        self.numbers = itertools.count(1)


def chosen_to_fail() -> set[int]:
    items = text.split(",") if (text := os.environ.get(FAIL, "")) else []
    if not all(item.strip().isdecimal() and len(item) < 10 and int(item) for item in items):
        raise ValueError(f"Expected {FAIL} to list numbers from 1, as in 2,5, got {text[:80]!r}.")
    return {*map(int, items)}


def planted_failure() -> str:
    """Counts a transfer, and gives the reason if it is to fail."""
    number = next(backend.state(_Count).numbers)
    return f"it is number {number}, which {FAIL} names" if number in chosen_to_fail() else ""


def admit(who: str, regions: Regions, runs: Sequence[Run], *, register: bool = True) -> bool:
    """Checks the local side. Unless the bytes exist, no mode of the sanitizer lets them move."""
    strays = [run for run in runs if run.place and not run.registered]
    beyond = [found for run in strays for found in outruns(who, *run[:3])][:1]
    problems = [f"{who} uses {run}, which no one region has" for run in strays[:1] if register]
    unregistered = [*map(checks.UNREGISTERED.finding, problems)]
    backend.first().sanitizer.report([*regions.check_alive(), *(beyond or unregistered)])
    return not beyond


def report_failure(who: str, reason: str) -> None:
    backend.first().sanitizer.report([checks.FAILED.finding(f"{who} has failed: {reason}")])
