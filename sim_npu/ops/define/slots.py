"""An input or output of a declared operator, and the dtype table and rules that follow from it."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass

from sim_npu.gate import Call, Rule, Slot, aclnn
from sim_npu.gate.axes import pattern
from sim_npu.gate.signature import Combination, Problem
from sim_npu.ops.define.protocol import Tolerance
from sim_npu.ops.define.values import Values
from sim_npu.tensor import DType, Format

HALVES = (DType.FLOAT16, DType.BF16)
FLOATS = (*HALVES, DType.FLOAT)
ANY: tuple[DType, ...] = ()
"""For an input whose dtype is free, or is checked by a rule of its own."""

Choice = DType | str
"""A dtype, its name, or the name of an earlier input whose dtype it shares."""


@dataclass(frozen=True)
class T:
    """A tensor: a pattern of named axes (see `sim_npu.gate.axes`), and its dtype or dtypes.

    Without a dtype it shares the first input's, and the first input is half-precision. An input
    without a pattern has any shape.
    """

    axes: str = ""
    dtype: Choice | tuple[Choice, ...] | None = None
    _: KW_ONLY
    optional: bool = False
    host: bool = False
    """Read as int32 from the host at setup, as lengths often are."""
    format: Format | str = Format.ND
    """For ATB's dialect. The aclnn dialect takes every row-major format."""
    values: Values | None = None
    """What it may hold, which the sanitizer checks and samples respect."""
    fill: float | str | tuple[float, float] | None = 1.0
    """For samples: a normal spread (a number or formula), a range, or `None` to leave it out."""
    raw: bool = False
    """The kernel gets it as `Bits`, not widened to float32. This suits large weights and caches."""
    dtype_rule: str | None = "dtype"
    shape_rule: str | None = "shapes"
    """The rules that check it. Inputs that name the same rule are checked together. With `None`,
    any checking is left to the operator, and the pattern only binds axes."""
    fix: str = ""
    """What to do when its shape rule refuses."""
    in_place: str | None = None
    """For an output: the input that it overwrites."""
    may_alias: tuple[str, ...] = ()
    """For an output: the inputs that it may lie exactly on."""
    made_from: tuple[str, ...] | None = None
    """For an output: the only inputs that it depends on, if not all."""
    rows_from: tuple[str, ...] = ()
    """For an output of a hand-written `compute`: inputs whose poison follows, row by row."""
    tolerance: Tolerance | None = None
    """For an output whose error is not that of rounding."""
    roundings: int = 1
    """For an output: how often the device rounds to its dtype on the way."""


Tensors = Mapping[str, T]


class Dtypes:
    """The dtypes that each of an operator's tensors may have, given the earlier ones'."""

    def __init__(self, tensors: Mapping[str, T]) -> None:
        self._tensors, first = tensors, next(iter(tensors))
        self.choices: dict[str, tuple[Choice, ...]] = {}
        for name, tensor in tensors.items():
            given = tensor.dtype
            if given is None:
                given = tensor.in_place or (HALVES if name == first else first)
            listed = given if isinstance(given, tuple) else (given,)
            self.choices[name] = tuple(c if c in self.choices else DType.of(c) for c in listed)

    def allowed(self, name: str, chosen: Mapping[str, DType]) -> list[DType]:
        """An input that is absent from `chosen` passes on what it would have allowed."""
        found: list[DType] = []
        for choice in self.choices[name]:
            if isinstance(choice, DType):
                found.append(choice)
            else:
                found += [chosen[choice]] if choice in chosen else self.allowed(choice, chosen)
        return list(dict.fromkeys(found))

    def slot(self, name: str) -> Slot:
        tensor = self._tensors[name]
        shape = pattern(tensor.axes).spell({}) if tensor.axes else "any"
        shared = "host", "optional", "in_place", "may_alias", "rows_from"
        options = {key: getattr(tensor, key) for key in shared}
        return Slot(name, shape, self._variable(name), tensor.format, **options)

    def _variable(self, name: str) -> Choice | None:
        if not self.choices[name]:
            return None
        first, *others = self.choices[name]
        return name if others else first if isinstance(first, DType) else self._variable(first)

    def table(self) -> tuple[Combination, ...]:
        rows: list[dict[str, DType]] = [{}]
        for name in self.choices:
            if self._variable(name) == name:
                rows = [row | {name: dtype} for row in rows for dtype in self.allowed(name, row)]
        return tuple(rows)

    def rule(self, rule: str, names: list[str]) -> Rule:
        def spell(name: str) -> str:
            each = (c if isinstance(c, DType) else f"{c}'s dtype" for c in self.choices[name])
            return " or ".join(map(str, each))

        def problem(call: Call) -> Problem:
            chosen = {name: call[name].dtype for name in self.choices if name in call}
            for name in filter(call.__contains__, names):
                if (allowed := self.allowed(name, chosen)) and chosen[name] not in allowed:
                    wanted = " or ".join(map(str, allowed))
                    return f" {call.label(name)}: expected dtype {wanted}, got {chosen[name]}"
                if len(leader := self.choices[name]) == 1 and isinstance(leader[0], str):
                    chosen.setdefault(leader[0], chosen[name])  # It speaks for an absent input.
            return None

        groups = itertools.groupby(filter(self.choices.get, names), spell)
        text = "; ".join(f"{', '.join(group)}: {spelled}" for spelled, group in groups)
        return Rule(rule, aclnn.INVALID, text, "Cast it.", problem)


def by_rule(inputs: Mapping[str, T], field: str) -> Iterator[tuple[str, list[str]]]:
    """Each rule that `field` names, with its inputs, in the order of first mention."""
    rules = {name: getattr(tensor, field) for name, tensor in inputs.items()}
    for rule in filter(None, dict.fromkeys(rules.values())):
        yield rule, [name for name in rules if rules[name] == rule]
