"""Expressions and statements, each of which is both Triton's source and its meaning in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from .dtypes import BOOL, INT32, DType, convert


@dataclass
class Frame:
    """What one program of the model works on."""

    memory: dict
    """For each dtype, its buffers end to end. A pointer is an index into that."""
    observed: dict
    """The memory that a real launch left, if there was one."""
    reached: set
    place: torch.Tensor
    """The program's position in the grid."""
    names: dict


@dataclass(frozen=True)
class Expression:
    code: str
    dtype: DType
    """For a pointer, the dtype that it points to."""
    shape: tuple
    meaning: Callable

    def __str__(self):
        return self.code

    def __call__(self, frame):
        value = self.meaning(frame)
        assert value.shape == self.shape, f"{self} has the shape {value.shape}, not {self.shape}."
        return value

    def to(self, dtype):
        return apply(f"{{}}.to({dtype})", dtype, lambda x: convert(x, self.dtype, dtype), self)

    def __add__(self, other):
        return self._operator("+", torch.add, other)

    def __sub__(self, other):
        return self._operator("-", torch.sub, other)

    def __mul__(self, other):
        return self._operator("*", torch.mul, other)

    def __and__(self, other):
        return self._operator("&", torch.bitwise_and, other)

    def __lt__(self, other):
        return self._operator("<", torch.lt, other, BOOL)

    def __ge__(self, other):
        return self._operator(">=", torch.ge, other, BOOL)

    def _operator(self, sign, function, other, dtype=None):
        other = other if isinstance(other, Expression) else literal(other, self.dtype)
        return apply(f"({{}} {sign} {{}})", dtype or self.dtype, function, self, other)


@dataclass(frozen=True)
class Statement:
    lines: list
    run: Callable


class Return(Exception):
    """Leaves a function of the model with these values."""


def apply(template, dtype, function, *operands, shape=None):
    """An operation, whose result is wrapped or rounded to `dtype`. By default it broadcasts."""
    return Expression(
        template.format(*operands),
        dtype,
        common_shape(*operands) if shape is None else tuple(shape),
        lambda frame: dtype.fit(function(*(each(frame) for each in operands))),
    )


def common_shape(*operands):
    return np.broadcast_shapes(*(each.shape for each in operands))


def literal(number, dtype=INT32):
    number = float(number) if dtype.floating else number
    value = dtype.fit(torch.tensor(number, dtype=dtype.wide))
    return Expression(repr(number), dtype, (), lambda _: value)


def variable(name, dtype, shape=()):
    return Expression(name, dtype, shape, lambda frame: frame.names[name])


def lanes(shape, axis):
    """Each lane's position along one axis."""
    size, index = shape[axis], ", ".join(":" if n == axis else "None" for n in range(len(shape)))
    own = tuple(size if n == axis else 1 for n in range(len(shape)))
    code = f"tl.arange(0, {size})" + f"[{index}]" * (len(shape) > 1)
    return Expression(code, INT32, own, lambda _: torch.arange(size).reshape(own))


def offset(pointer, by):
    shape = common_shape(pointer, by)
    return Expression(f"({pointer} + {by})", pointer.dtype, shape, lambda f: pointer(f) + by(f))


def where(test, x, y):
    return apply("tl.where({}, {}, {})", y.dtype, lambda c, p, q: p.where(c != 0, q), test, x, y)


def without_nan(x):
    if not x.dtype.floating:
        return x
    return apply("tl.where({0} == {0}, {0}, 1.0)", x.dtype, lambda v: v.where(v == v, 1.0), x)


def assignment(targets, values):
    def run(frame):
        results = [each(frame) for each in values]
        frame.names.update(zip((each.code for each in targets), results, strict=True))

    return Statement([f"{listed(targets)} = {listed(values)}"], run)


def sequence(statements):
    def run(frame):
        for each in statements:
            each.run(frame)

    return Statement([line for each in statements for line in each.lines], run)


def indented(statement):
    return [f"    {line}" for line in statement.lines]


def definition(signature, body):
    return "\n".join(["", "@triton.jit", f"def {signature}:", *indented(body), ""])


def listed(items):
    return ", ".join(map(str, items))
