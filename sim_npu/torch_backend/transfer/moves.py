"""What every transfer does on the side that asks for it."""

import itertools
import os
from collections.abc import Sequence

from sim_npu.errors import Finding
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
    """Checks the local side. Bytes that may not exist move in no mode of the sanitizer."""
    strays = [x for x in runs if not x.registered and (x.place or regions.over_ascend)]
    unsafe = [found for run in strays for found in outruns(who, *run[:3])]
    unregistered: list[Finding] = []
    for run in strays if register else ():
        where = "no one region" if run.place else "no region, and no live tensor of a device,"
        found = checks.UNREGISTERED.finding(f"{who} uses {run}, which {where} has")
        (unregistered if run.place else unsafe).append(found)
    backend.first().sanitizer.report([*regions.check_alive(), *(unsafe or unregistered)[:1]])
    return not unsafe


def report_failure(who: str, reason: str) -> None:
    backend.first().sanitizer.report([checks.FAILED.finding(f"{who} has failed: {reason}")])
