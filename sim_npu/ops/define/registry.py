"""Operators by name."""

import difflib
import importlib
import os
import reprlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, TypeVar

from sim_npu.device.limits import LIFTABLE
from sim_npu.errors import Refusal
from sim_npu.gate.signature import fold
from sim_npu.ops.define.protocol import PARAM_TYPE, Operator

UNKNOWN_OPERATOR = Refusal(
    "param.operator", "a known operator", "`sim-npu explain` lists them.", phase="create"
)
UNKNOWN_NAME = Refusal(
    "param.name",
    "known parameter names, except in ATB's JSON",
    "Check the spelling.",
    phase="create",
)
_OPERATORS: dict[str, type[Operator]] = {}
_ORIGINS: dict[str, str] = {}
"""Where each was written: a file keeps its names, whichever module it is loaded as."""
_WATCHERS: list[Callable[[type[Operator]], None]] = []
_T = TypeVar("_T", bound=type[Operator])
_GRAPH_OPERATORS = ("sim_npu.serving.layer",)
"""Modules of built-in operators that are made of others. They import this package, so they are
loaded on demand: what is known by name must not depend on what the caller has imported."""


def _key(name: str) -> str:
    return fold(name).removesuffix("operation")


def register(operator: _T) -> _T:
    """Makes an operator known to `from_json` and to the command line.

    Raises `ValueError` if another operator has its name. A module may be loaded again.
    """
    key = _key(operator.__name__)
    if not operator.__module__.startswith("sim_npu."):
        operators()  # The names of those that are loaded on demand are taken too.
    file = getattr(sys.modules.get(operator.__module__), "__file__", None)
    origin = f"{operator.__qualname__} in {os.path.realpath(file) if file else operator.__module__}"
    if _OPERATORS.get(key, operator) is not operator and _ORIGINS.get(key, origin) != origin:
        raise ValueError(
            f"Cannot register {operator.__name__}: the name is taken by {_ORIGINS[key]}. Letter "
            "case and the suffix Operation do not count. Rename the class."
        )
    for watcher in _WATCHERS:
        watcher(operator)
    if _OPERATORS.get(key) is not operator:
        _OPERATORS[key], _ORIGINS[key] = operator, origin
    LIFTABLE.update(operator.limits)
    return operator


def watch(watcher: Callable[[type[Operator]], None]) -> None:
    """Shows `watcher` every operator: those that are registered now, and each later one."""
    for operator in registered():
        watcher(operator)
    _WATCHERS.append(watcher)


def operators() -> list[type[Operator]]:
    """Every built-in operator, and those that have been given to `register`."""
    for module in _GRAPH_OPERATORS:
        importlib.import_module(module)
    return registered()


def registered() -> list[type[Operator]]:
    """The operators whose modules have been imported."""
    return list(_OPERATORS.values())


def find(name: str) -> type[Operator]:
    """An operator by name, in any letter case, with or without ATB's `Operation` suffix."""
    if _key(name) not in _OPERATORS:
        known = ", ".join(operator.__name__ for operator in operators())
        if _key(name) not in _OPERATORS:  # Listing them has loaded the rest.
            raise UNKNOWN_OPERATOR.error(f"Unknown operator {name!r}", f"Use one of: {known}.")
    return _OPERATORS[_key(name)]


def from_json(name: str, values: Mapping[str, Any]) -> Operator:
    """Parameters from ATB's JSON: camelCase keys, integer enums, unknown keys ignored."""
    if not isinstance(values, Mapping):
        raise PARAM_TYPE.error(f"Expected a JSON object, got {reprlib.repr(values)}")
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
            problem = f"{operator.__name__} has no parameter {key!r}; it has {known}"
            raise UNKNOWN_NAME.error(problem, hint)
    return operator(**{names[fold(key)]: value for key, value in values.items()})
