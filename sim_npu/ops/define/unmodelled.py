"""For operators of which only some modes are modelled. The others must never be misjudged."""

from collections.abc import Callable, Mapping
from typing import Any

from sim_npu.errors import UnsupportedError
from sim_npu.gate import Call, Rule, Stage
from sim_npu.gate.rules import PARAM
from sim_npu.gate.signature import Problem


def only_defaults(operator: str, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Raises if JSON sets one of ATB's parameters that we lack to anything but its default."""
    for key, default in defaults.items():
        if values.get(key, default) != default:
            raise UnsupportedError(f"{operator}: only {key} {default} is modelled. Leave it out.")


def only(
    name: str, text: str, got: Callable[[Call], Problem], stage: Stage = Stage.DESCRIPTORS
) -> Rule:
    """A limit of ours, not of the device's, that takes its turn among the rules."""

    def problem(call: Call) -> None:
        if found := got(call):
            raise UnsupportedError(f"{call.signature.name} is modelled only {text}, got {found}.")

    return Rule(name, PARAM, f"modelled only {text}; else UnsupportedError", "", problem, stage)


def later(prefix: str, operator: object, **values: tuple[Any, ...]) -> list[Rule]:
    """Parameters' values that the device takes and that we do not model."""

    def rule(key: str, lacking: tuple[Any, ...]) -> Rule:
        value = getattr(operator, key)
        text = f"for a {key} other than {' or '.join(map(str, lacking))}"
        name = f"{prefix}.modelled-{key.replace('_', '-')}"
        return only(name, text, lambda _: value in lacking and f"{value}", Stage.CREATE)

    return [rule(*each) for each in values.items()]
