"""Signatures: an operator's slots, its dtype and format table, and its rules, all as data."""

import contextlib
import enum
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from sim_npu.errors import AclStatus, Status
from sim_npu.tensor import DType, Format

Combination = Mapping[str, DType | Format]
"""One row of a dtype and format table: a value for each variable that the slots name."""

HALF: tuple[Combination, ...] = ({"half": DType.FLOAT16}, {"half": DType.BF16})

Problem = str | Literal[False] | None


def fold(name: str) -> str:
    """The form in which `kv_cache` and `kvCache` are the same name."""
    return name.replace("_", "").lower()


@dataclass(frozen=True)
class Slot:
    """One input or output.

    `dtype` and `format` are fixed, or name a variable of the signature's table; a dtype of
    `None` is free. `shape` is for the reader: the rules do the checking.
    """

    name: str
    shape: str
    dtype: DType | str | None = "half"
    format: Format | str = Format.ND
    host: bool = False
    """Read through the host address at setup, not on the device at execute."""
    optional: bool = False
    """May be an empty tensor."""
    in_place: str | None = None
    """For an output: the input whose buffer the caller is expected to pass here too."""
    may_alias: tuple[str, ...] = ()
    """For an output: the inputs that it may lie exactly on, though it need not."""
    rows_from: tuple[str, ...] = ()
    """For an output: inputs whose rows become its rows, one for one, so that poison follows."""

    def __post_init__(self) -> None:
        with contextlib.suppress(ValueError):  # Any other name is a variable of the table.
            if isinstance(self.dtype, str) and self.dtype != "half":
                object.__setattr__(self, "dtype", DType.of(self.dtype))

    @property
    def first_axis(self) -> str:
        """Its name in `shape`, if it has one."""
        found = re.match(r"\[([^],]*[A-Za-z.][^],]*)", self.shape)
        return found[1] if found else ""

    def resolve(self, combination: Combination) -> tuple[Any, Any]:
        """The dtype and format that this slot has in one row of the table."""
        dtype, format = self.dtype, self.format
        return (
            combination[dtype] if isinstance(dtype, str) else dtype,
            combination[format] if isinstance(format, str) else format,
        )


class Stage(enum.Enum):
    """When a rule runs. The value is how the reference prints it."""

    CREATE = "create"
    INFER = "infer-shape"
    DESCRIPTORS = "infer-shape, setup"
    SETUP = "setup"
    HOST = "setup, on host data"
    PLAN = "execute (setup succeeds)"


@dataclass(frozen=True)
class Rule:
    """Something that must hold, or the device refuses with `status`.

    Given a `Call`, `problem` describes what is wrong, or gives something false if the rule holds.
    """

    name: str
    status: Status | AclStatus
    text: str
    fix: str
    problem: Callable[[Any], Problem]
    stage: Stage = Stage.DESCRIPTORS


@dataclass(frozen=True)
class Dialect:
    """How one of the device's two libraries of operators refuses."""

    parameter: Status | AclStatus
    shape: Status | AclStatus
    has_table: bool
    """Whether one rule checks all dtypes and formats against a table, and not a rule for each."""


ATB = Dialect(Status.ERROR_INVALID_PARAM, Status.ERROR_INVALID_TENSOR_DIM, has_table=True)
_INVALID = AclStatus.ACLNN_ERR_PARAM_INVALID
ACLNN = Dialect(_INVALID, _INVALID, has_table=False)
"""Its torch calls take a batch of no rows, and then launch nothing."""


@dataclass(frozen=True, eq=False)
class Signature:
    """What one operator takes in one mode. Rules run in order, and the first broken one decides."""

    name: str
    inputs: tuple[Slot, ...] = ()
    outputs: tuple[Slot, ...] = ()
    rules: tuple[Rule, ...] = ()
    table: tuple[Combination, ...] = HALF
    checked: bool = True
    """Whether the device enforces the table. If not, it is what the kernel assumes."""
    mutated: tuple[str, ...] = ()
    """Inputs that are written although no output stands for them."""
    dialect: Dialect = ATB
    in_steps: bool = False
    """Whether it is a series of launches, each of which is checked for its own overlaps."""

    @cached_property
    def slots(self) -> dict[str, Slot]:
        return {slot.name: slot for slot in (*self.inputs, *self.outputs)}

    @cached_property
    def late_rules(self) -> tuple[Rule, ...]:
        """Those that descriptors alone do not settle, and that therefore run at every setup."""
        return tuple(rule for rule in self.rules if rule.stage in (Stage.HOST, Stage.PLAN))

    @cached_property
    def labels(self) -> dict[str, str]:
        """How messages name each slot: `input 2 (kvCache)`."""
        sides = {"input": self.inputs, "output": self.outputs}
        return {
            slot.name: f"{side} {index} ({slot.name})"
            for side, slots in sides.items()
            for index, slot in enumerate(slots)
        }

    def input_name(self, spelling: str) -> str | None:
        """The input that `spelling` means, in snake_case or camelCase."""
        return next((slot.name for slot in self.inputs if fold(slot.name) == fold(spelling)), None)
