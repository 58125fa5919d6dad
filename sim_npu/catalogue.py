"""The catalogue: every operator, rule and finding as plain data, read from its definition.

An operator brings its own rules and checks. The others are the `Refusal` and `Check` constants of
the modules that raise them. The PyTorch back end keeps its own in files called `refusals.py` or
`checks.py`, which import neither torch nor Triton. `sim-npu explain --json` prints this data.
"""

import dataclasses
import difflib
import importlib
import inspect
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sim_npu import ops
from sim_npu.device import Device
from sim_npu.errors import Check, Refusal
from sim_npu.gate import Rule, Signature, Slot, Stage
from sim_npu.ops import Operator
from sim_npu.ops.define import registry
from sim_npu.ops.define.params import Choice, json_key
from sim_npu.runtime import Operation

Description = dict[str, Any]

_LAYERS = ("acl", "graph", "parallel", "serving", "testing.cases")
"""Importing these loads every definition but those of the PyTorch back end."""


def explain(name: str) -> Description:
    """Describes an operator, or the rule or finding that a message names, as plain data.

    For a rule or finding, `rules` and `checks` list each form of it, with its `text` and `fix`.
    Raises `ValueError` for an unknown rule, and `LaunchError` for an unknown operator.
    """
    if "." not in name:
        return of_operator(registry.find(name))
    known = by_rule_name()
    if name.lower() not in known:
        close = difflib.get_close_matches(name[:80].lower(), known, n=1)
        hint = f"Did you mean {close[0]}?" if close else "`sim-npu explain --markdown` lists them."
        raise ValueError(f"Unknown rule or finding {name[:80]!r}. {hint}")
    return known[name.lower()]


def everything() -> Description:
    """Every operator, and the rules and checks that belong to none of them."""
    operators = [of_operator(op) for op in sorted(ops.operators(), key=lambda op: op.__name__)]
    owned = [check for operator in operators for check in operator["checks"]]
    checks = map(dataclasses.asdict, _defined(Check))
    return {
        "operators": operators,
        "rules": list(map(_rule, _defined(Refusal))),
        "checks": [check for check in checks if check not in owned],
    }


def _defined(kind: type) -> list[Any]:
    """The constants of this type in the package's modules, in order of name."""
    root = Path(__file__).parent
    files = (f for stem in ("refusals", "checks") for f in root.glob(f"torch_backend/**/{stem}.py"))
    for name in (*_LAYERS, *(".".join(f.relative_to(root).with_suffix("").parts) for f in files)):
        importlib.import_module(f"sim_npu.{name}")
    modules = [each for name, each in sys.modules.copy().items() if name.startswith("sim_npu.")]
    found = {value for each in modules for value in vars(each).values() if type(value) is kind}
    return sorted(found, key=lambda each: (each.name, each.text))


def by_rule_name() -> dict[str, Description]:
    """Every form of each rule and check. `operator` is `None` for those of no operator."""
    whole = everything()
    found: dict[str, Description] = {}
    for owner in (whole, *whole["operators"]):
        for kind in ("rules", "checks"):
            for row in owner[kind]:
                name, modes = row["name"], [mode["name"] for mode in owner.get("modes", ())]
                entry = found.setdefault(name, {"name": name, "rules": [], "checks": []})
                entry[kind].append(row | {"operator": owner.get("name"), "all_modes": modes})
    return found


def of_operator(operator: type[Operator]) -> Description:
    """All the named modes at once. Each slot, dtype table and rule says which modes have it."""
    named = {**operator.modes, **operator.refused_modes} or {"default": {}}
    return _describe(operator, {name: operator(**values) for name, values in named.items()})


def of_params(params: Operator, name: str) -> Description:
    """One parameter set. Raises `LaunchError` if the device would not create it."""
    Operation(params, Device())
    return _describe(type(params), {name: params})


def _describe(operator: type[Operator], modes: Mapping[str, Operator]) -> Description:
    signatures = {name: params.signature() for name, params in modes.items()}
    by_mode = {name: (*p.creation_rules(), *signatures[name].rules) for name, p in modes.items()}
    rules = _unite({name: map(_rule, each) for name, each in by_mode.items()})
    checks = dict.fromkeys(check for params in modes.values() for check in params.checks)
    stages = [stage.value for stage in Stage]
    summary, _, details = (inspect.getdoc(operator) or "").partition("\n\n")
    return {
        "name": operator.__name__,
        "summary": _one_line(summary),
        "details": _one_line(details),
        "parameters": list(map(_parameter, dataclasses.fields(operator))),
        "modes": [
            {
                "name": name,
                "params": _changed(params),
                "launches": name not in operator.refused_modes,
                "inputs": [slot.name for slot in signatures[name].inputs],
                "outputs": [slot.name for slot in signatures[name].outputs],
            }
            for name, params in modes.items()
        ],
        "inputs": _unite({name: map(_slot, s.inputs) for name, s in signatures.items()}),
        "outputs": _unite({name: map(_slot, s.outputs) for name, s in signatures.items()}),
        "dtypes": _unite({name: [_table(s)] for name, s in signatures.items()}),
        "rules": sorted(rules, key=lambda rule: stages.index(rule["phase"])),
        "checks": list(map(dataclasses.asdict, checks)),
        "sample": _one_line(next(iter(modes.values())).sample_help()),
    }


def _unite(by_mode: Mapping[str, Iterable[Description]]) -> list[Description]:
    """Each distinct row once, with its modes. Rows of one name stay together.

    A name that a later mode brings goes before the one that follows it there.
    """
    order: list[str | None] = []
    rows: list[tuple[Description, list[str]]] = []
    for mode, given in by_mode.items():
        place = len(order)
        for row in reversed(list(given)):
            if row.get("name") not in order:
                order.insert(place, row.get("name"))
            place = order.index(row.get("name"))
            modes = next((modes for seen, modes in rows if seen == row), None)
            if modes is None:
                rows.append((row, [mode]))
            elif mode not in modes:
                modes.append(mode)
    rows.sort(key=lambda pair: order.index(pair[0].get("name")))
    return [row | {"modes": modes} for row, modes in rows]


def _rule(rule: Rule | Refusal) -> Description:
    if isinstance(rule, Rule):
        phase = rule.stage.value
    else:
        phase = ", ".join(filter(None, (rule.phase, rule.also))).replace("_", "-")
    name, status = rule.name, rule.status.name
    return {"name": name, "text": rule.text, "status": status, "phase": phase, "fix": rule.fix}


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _value(value: Any) -> Any:
    return value.name.lower() if isinstance(value, Choice) else value


def _parameter(field: dataclasses.Field) -> Description:
    return {
        "name": field.name,
        "json": json_key(field),
        "type": str(field.metadata["kind"]),
        "default": _value(field.default),
        "doc": field.metadata["doc"],
    }


def _changed(params: Operator) -> Description:
    return {
        field.name: _value(getattr(params, field.name))
        for field in dataclasses.fields(params)
        if getattr(params, field.name) != field.default
    }


def _slot(slot: Slot) -> Description:
    dtype = "any" if slot.dtype is None else str(slot.dtype)
    return dataclasses.asdict(slot) | {"dtype": dtype, "format": str(slot.format)}


def _table(signature: Signature) -> Description:
    rows = [{name: str(value) for name, value in row.items()} for row in signature.table]
    as_table = signature.dialect.has_table
    return {"combinations": rows, "checked": signature.checked, "as_table": as_table}
