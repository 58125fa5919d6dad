"""Limits that differ between Atlas A2 and A3."""

import dataclasses

from sim_npu.device import Chip
from sim_npu.gate import Rule, Stage, aclnn
from sim_npu.ops.define import Declared, Require


def is_a3(chip: Chip) -> bool:
    return chip.name.startswith("Ascend910_93")


def on_chips(operator: Declared, series: str, *rules: Require) -> list[Rule]:
    """Conditions on the axes that hold on one series only."""

    def limited(rule: Require) -> Rule:
        built = rule.rule(operator.prefix, operator.axes, aclnn.TILING, Stage.DESCRIPTORS)
        return dataclasses.replace(
            built,
            text=f"on Atlas {series}, {built.text}",
            problem=lambda call: is_a3(call.chip) == (series == "A3") and built.problem(call),
        )

    return [limited(rule) for rule in rules]
