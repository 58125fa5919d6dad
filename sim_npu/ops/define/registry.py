"""Operators by name."""

import difflib
import importlib
import reprlib
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

from sim_npu.device.limits import LIFTABLE
from sim_npu.errors import LaunchError, Status
from sim_npu.gate.signature import fold
from sim_npu.ops.define.protocol import Operator

_OPERATORS: dict[str, type[Operator]] = {}
_T = TypeVar("_T", bound=type[Operator])
_GRAPH_OPERATORS = ("sim_npu.serving.layer",)
"""Modules of built-in operators that are made of others. They import this package, so they are
loaded on demand: what is known by name must not depend on what the caller has imported."""


def _key(name: str) -> str:
    return fold(name).removesuffix("operation")


def _refusal(message: str, rule: str) -> LaunchError:
    return LaunchError(message, Status.ERROR_INVALID_PARAM, "create", rule)


def register(operator: _T) -> _T:
    """Makes an operator known to `from_json` and to the command line."""
    _OPERATORS[_key(operator.__name__)] = operator
    LIFTABLE.update(operator.limits)
    return operator


def operators() -> list[type[Operator]]:
    """Every built-in operator, and those that have been given to `register`."""
    for module in _GRAPH_OPERATORS:
        importlib.import_module(module)
    return list(_OPERATORS.values())


def find(name: str) -> type[Operator]:
    """An operator by name, in any letter case, with or without ATB's `Operation` suffix."""
    if _key(name) not in _OPERATORS:
        known = ", ".join(operator.__name__ for operator in operators())
        if _key(name) not in _OPERATORS:  # Listing them has loaded the rest.
            raise _refusal(f"Unknown operator {name!r}. Use one of: {known}.", "param.operator")
    return _OPERATORS[_key(name)]


def from_json(name: str, values: Mapping[str, Any]) -> Operator:
    """Parameters from ATB's JSON: camelCase keys, integer enums, unknown keys ignored."""
    if not isinstance(values, Mapping):
        raise _refusal(f"Expected a JSON object, got {reprlib.repr(values)}.", "param.type")
    return find(name).from_json(values)


def from_options(name: str, values: Mapping[str, Any]) -> Operator:
    """Parameters as people type them: either spelling, enums by name, and no unknown key."""
    operator = find(name)
    values = operator.flatten(values)
    names = {fold(field.name): field.name for field in fields(operator)}
    for key in values:
        if fold(key) not in names:
            close = difflib.get_close_matches(fold(key), names, n=1)
            hint = f"Did you mean {names[close[0]]}?" if close else ""
            known = ", ".join(names.values())
            message = f"{operator.__name__} has no parameter {key!r}; it has {known}. {hint}"
            raise _refusal(message.strip(), "param.name")
    return operator(**{names[fold(key)]: value for key, value in values.items()})
