"""Checks of what the profiler is given."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, TypeVar

from sim_npu.verdict.callers import caller

_E = TypeVar("_E", bound=StrEnum)


def expect(holds: object, call: str, name: str, wanted: str, value: object) -> None:
    if not holds:
        raise ValueError(f"{call} {name}: expected {wanted}, got {value!r}, at {caller()}.")


def flags(call: str, **values: object) -> None:
    for name, value in values.items():
        expect(value in (True, False, None), call, name, "True or False", value)


def text(call: str, **values: object) -> None:
    for name, value in values.items():
        expect(value and isinstance(value, str), call, name, "a string that is not empty", value)


def count(call: str, name: str, value: object, least: int = 0) -> None:
    holds = isinstance(value, int) and value >= least
    expect(holds, call, name, f"an integer from {least}", value)


def member(call: str, name: str, value: Any, kind: type[_E]) -> _E:
    wanted = "one of " + ", ".join(f"{kind.__name__}.{each.name}" for each in kind)
    expect(value in list(kind), call, name, wanted, value)
    return kind(value)


def listed(call: str, name: str, values: Any) -> list[Any]:
    """`None` is an empty list."""
    holds = values is None or (isinstance(values, Iterable) and not isinstance(values, str))
    expect(holds, call, name, "a list", values)
    return list(values or ())
