"""Parameter fields: their C types, and how Python and JSON values become them."""

import contextlib
import dataclasses
import enum
import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from sim_npu.gate.signature import fold
from sim_npu.tensor import DType


class Choice(enum.IntEnum):
    """An enum parameter. Give it as a member, a number or a name in any letter case."""

    def __str__(self) -> str:
        return f"{self.name.lower()} ({self.value})"

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


class Kind:
    """The C type of a field. Conversions raise `ValueError` with what was expected."""

    def from_python(self, value: Any) -> Any:
        raise NotImplementedError

    def from_json(self, value: Any) -> Any:
        """As ATB's JSON reader converts; the result then goes through `from_python`."""
        return value

    def to_json(self, value: Any) -> Any:
        return value


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


@dataclass(frozen=True)
class Int(Kind):
    bits: int = 32
    signed: bool = True
    choices: type[Choice] | None = None
    prefix: str = ""
    """What ATB's names for the choices start with; it may be left off."""

    def __str__(self) -> str:
        if self.choices:
            return ", ".join(map(str, self.choices))
        return f"{'' if self.signed else 'u'}int{self.bits}"

    def _wrap(self, value: int) -> int:
        low = -(1 << self.bits - 1) if self.signed else 0
        return (value - low) % (1 << self.bits) + low

    def from_python(self, value: Any) -> int:
        if isinstance(value, str) and self.choices:
            for name, choice in self.choices.__members__.items():
                if fold(value) in (fold(name), fold(self.prefix + name)):
                    return choice
        if getattr(value, "shape", None) == ():
            value = np.asarray(value).item()
        if not (_is_number(value) and isinstance(value, numbers.Integral)):
            raise ValueError(f"one of {self}" if self.choices else "an integer")
        number = int(value)
        if self._wrap(number) != number:
            raise ValueError(f"an integer that fits {dataclasses.replace(self, choices=None)}")
        return next((choice for choice in self.choices or () if choice == number), number)

    def from_json(self, value: Any) -> int:
        if not _is_number(value) or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError("a number")
        return self._wrap(int(value))

    def to_json(self, value: int) -> int:
        return int(value)


class Float(Kind):
    def __str__(self) -> str:
        return "float32"

    def from_python(self, value: Any) -> float:
        if getattr(value, "shape", None) == () and np.asarray(value).dtype.kind in "fiuV":
            return float(value)
        if not _is_number(value) or (isinstance(value, int) and value.bit_length() > 1023):
            raise ValueError("a number")
        return float(value)


class Bool(Kind):
    def __str__(self) -> str:
        return "bool"

    def from_python(self, value: Any) -> bool:
        if not isinstance(value, bool | np.bool_):
            raise ValueError("true or false")
        return bool(value)


class Text(Kind):
    def __str__(self) -> str:
        return "string"

    def from_python(self, value: Any) -> str:
        if not isinstance(value, str):
            raise ValueError("a string")
        return value


class Dtype(Kind):
    """`DType.UNDEFINED` stands for a default that depends on the inputs."""

    def __str__(self) -> str:
        return "dtype"

    def from_python(self, value: Any) -> DType:
        if isinstance(value, str) or (_is_number(value) and value in list(DType)):
            with contextlib.suppress(ValueError):
                return DType.of(value) if isinstance(value, str) else DType(value)
        raise ValueError("a dtype's name or number")

    def to_json(self, value: DType) -> int:
        return int(value)


@dataclass(frozen=True)
class Ints(Kind):
    item: Int = Int()

    def __str__(self) -> str:
        return f"list of {self.item}"

    def _items(self, value: Any) -> list[Any]:
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if not isinstance(value, list | tuple | bytes):
            raise ValueError(f"a {self}")
        return list(value)

    def from_python(self, value: Any) -> tuple[int, ...]:
        return tuple(map(self.item.from_python, self._items(value)))

    def from_json(self, value: Any) -> list[int]:
        return list(map(self.item.from_json, self._items(value)))

    def to_json(self, value: tuple[int, ...]) -> list[int]:
        return list(value)


def param(default: Any, kind: Kind, doc: str) -> Any:
    """Declares a field of an operator's dataclass."""
    return dataclasses.field(default=default, metadata={"kind": kind, "doc": doc})


def reserved() -> Any:
    """Declares ATB's `rsv` field."""
    metadata = {"kind": Ints(Int(8, signed=False)), "doc": "Reserved; every byte must be 0."}
    return dataclasses.field(default=(), repr=False, metadata=metadata)


def json_key(field: dataclasses.Field) -> str:
    """ATB's camelCase spelling of a field's name."""
    first, *rest = field.name.split("_")
    return first + "".join(word.capitalize() for word in rest)


def float32(value: float) -> float:
    """`value` as a float32 field holds it."""
    with np.errstate(over="ignore"):
        return float(np.float32(value))
