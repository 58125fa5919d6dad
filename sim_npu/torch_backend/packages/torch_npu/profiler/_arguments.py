"""Checks of what the profiler is given. A mistake here spoils a profile, and not the program."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, TypeVar

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.refusals import PROFILER_IGNORED

_E = TypeVar("_E", bound=StrEnum)


def warn(problem: str) -> None:
    backend.first().sanitizer.report([PROFILER_IGNORED.finding(problem)])


def expect(holds: object, call: str, name: str, wanted: str, value: object) -> bool:
    if not holds:
        warn(f"{call} {name}: expected {wanted}, got {value!r}")
    return bool(holds)


def flag(call: str, name: str, value: object, default: bool = False) -> bool:
    is_valid = expect(value in (True, False, None), call, name, "True or False", value)
    return bool(value) if is_valid else default


def text(call: str, name: str, value: object) -> bool:
    return expect(isinstance(value, str) and value, call, name, "a string that is not empty", value)


def count(call: str, name: str, value: Any, least: int = 0) -> int:
    holds = isinstance(value, int) and value >= least
    return value if expect(holds, call, name, f"an integer from {least}", value) else least


def members(call: str, name: str, values: Any, kind: type[_E]) -> set[_E]:
    """Those of the values that are valid."""
    wanted = "one of " + ", ".join(f"{kind.__name__}.{each.name}" for each in kind)
    given = listed(call, name, values)
    return {kind(each) for each in given if expect(each in list(kind), call, name, wanted, each)}


def listed(call: str, name: str, values: Any) -> list[Any]:
    """`None` is an empty list."""
    holds = isinstance(values, Iterable) and not isinstance(values, str)
    return (
        list(values) if values is not None and expect(holds, call, name, "a list", values) else []
    )
