"""Operations that work lane by lane, and the recipes that use them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .builder import variants
from .dtypes import (
    ALL,
    BFLOAT16,
    BITS,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT16,
    INT32,
    INTEGERS,
    NUMBERS,
    ROUNDOFF,
    SIGNED,
    SUBNORMAL,
    DType,
)
from .syntax import apply, literal, where, without_nan

_KEEP_NAN = "propagate_nan=tl.PropagateNan.ALL"


@dataclass(frozen=True)
class Operation:
    template: str
    function: Callable
    takes: tuple
    gives: DType | None = None
    divides: bool = False
    any_zero: bool = False
    """The sign of a zero result is unspecified, or depends on Triton's release."""
    portable: tuple = ALL
    """The dtypes for which upstream's interpreter gets it right."""

    @property
    def arity(self):
        return self.template.count("{}")

    def suits(self, b):
        return [each for each in self.takes if not b.portable or each in self.portable]

    def __call__(self, *operands):
        dtype = operands[0].dtype
        if self.divides:
            x, y = operands
            y = apply("tl.where({0} == 0, 3, {0})", dtype, lambda v: v.where(v != 0, 3), y)
            operands = x, y
        result = apply(self.template, self.gives or dtype, self.function, *operands)
        return result.to(dtype) + 0.0 if self.any_zero and dtype.floating else result


def _quotient(x, y):
    """The least integer over -1 wraps, where the host would trap."""
    return torch.where(y == -1, -x, torch.div(x, y.where(y != -1, 1), rounding_mode="trunc"))


def _remainder(x, y):
    return torch.fmod(x, y) if x.is_floating_point() else x - _quotient(x, y) * y


def _ratio(x, y):
    return x.float().double() / y.float().double()


def _high_half(x, y):
    return (x & 0x7FFFFFFF) * (y & 0x7FFFFFFF) >> 32


_COMPARISONS = {"<": torch.lt, "<=": torch.le, ">": torch.gt, ">=": torch.ge}
_COMPARISONS |= {"==": torch.eq, "!=": torch.ne}
_SINGLE = (FLOAT32,)
OPERATIONS = [
    Operation("({} + {})", torch.add, NUMBERS),
    Operation("({} + {})", torch.bitwise_or, (BOOL,), portable=()),
    Operation("({} - {})", torch.sub, ALL, portable=NUMBERS),
    Operation("({} * {})", torch.mul, ALL, portable=NUMBERS),
    Operation("({} / {})", _ratio, NUMBERS, FLOAT32, divides=True),
    Operation("({} // {})", _quotient, INTEGERS, divides=True),
    Operation("({} % {})", _remainder, INTEGERS, divides=True),
    Operation("({} % {})", _remainder, FLOATS, FLOAT32, divides=True),
    Operation("tl.div_rn({}, {})", torch.div, _SINGLE, divides=True),
    Operation("tl.umulhi({} & 0x7FFFFFFF, {} & 0x7FFFFFFF)", _high_half, (INT32,)),
    Operation("({} & {})", torch.bitwise_and, BITS),
    Operation("({} | {})", torch.bitwise_or, BITS),
    Operation("({} ^ {})", torch.bitwise_xor, BITS),
    *(Operation(f"({{}} {sign} {{}})", f, ALL, BOOL) for sign, f in _COMPARISONS.items()),
    Operation("tl.minimum({}, {})", torch.fmin, ALL, any_zero=True, portable=BITS),
    Operation("tl.maximum({}, {})", torch.fmax, ALL, any_zero=True, portable=BITS),
    Operation(f"tl.minimum({{}}, {{}}, {_KEEP_NAN})", torch.minimum, FLOATS, any_zero=True),
    Operation(f"tl.maximum({{}}, {{}}, {_KEEP_NAN})", torch.maximum, FLOATS, any_zero=True),
    Operation(
        f"tl.clamp({{}}, -1.5, 2.0, {_KEEP_NAN})", lambda x: x.clamp(-1.5, 2), FLOATS, any_zero=True
    ),
    Operation("(-{})", torch.neg, (*SIGNED, *FLOATS), any_zero=True),
    Operation("(~{})", torch.bitwise_not, BITS, portable=(BOOL, *SIGNED)),
    Operation("tl.abs({})", torch.abs, NUMBERS),
    Operation("tl.floor({})", torch.floor, FLOATS, portable=_SINGLE),
    Operation("tl.ceil({})", torch.ceil, FLOATS, portable=_SINGLE),
    Operation("tl.sqrt({})", torch.sqrt, FLOATS, portable=_SINGLE),
    Operation("tl.sqrt_rn({})", torch.sqrt, _SINGLE),
]
FUNCTIONS = ("exp", "exp2", "log", "log2", "sin", "cos", "erf", "rsqrt")
SHIFTS = {"<<": torch.bitwise_left_shift, ">>": torch.bitwise_right_shift}


def transcend(b, name, x):
    """Good float32 libraries are within 4 units in the last place, and a unit is 2 roundoffs."""

    def function(x):
        true = getattr(torch, name)(x)
        return true, 8 * ROUNDOFF * true.nan_to_num(0, 0, 0).abs() + 4 * SUBNORMAL

    b.estimate(f"tl.{name}({{}})", x.dtype, function, x)


def fuse(b, x, y, z):
    """The product is exact. The sum may be rounded to the next wider float before its own."""

    def function(p, q, r):
        true, roundoff = p * q + r, 2.0**-52 if x.dtype == FLOAT32 else ROUNDOFF
        return true, roundoff * true.nan_to_num(0, 0, 0).abs()

    b.estimate("tl.fma({}, {}, {})", x.dtype, function, x, y, z)


def shifted(sign, x, by):
    return apply(f"({{}} {sign} {{}})", x.dtype, SHIFTS[sign], x, by)


def truncated(x, dtype):
    def function(v):
        top = torch.finfo(dtype.stored).max
        return dtype.fit(v.where(v.isinf(), v.clamp(-top, top)), torch.trunc)

    return apply(f'{{}}.to({dtype}, fp_downcast_rounding="rtz")', dtype, function, x)


def reinterpreted(b, x):
    """Between floats and integers. A NaN's bits are unspecified, so none goes in or comes out."""
    floats = [each for each in FLOATS if each.bits == x.dtype.bits]
    dtype = {16: INT16, 32: INT32}[x.dtype.bits] if x.dtype.floating else b.dtype(floats)

    def function(v):
        return v.to(x.dtype.stored).view(dtype.stored)

    result = apply(f"{{}}.to({dtype}, bitcast=True)", dtype, function, without_nan(x))
    return without_nan(b.bind(result))


def chain(b):
    """A few operations, each on the result of the last."""
    shape = b.shape()
    x = b.value(b.dtype(), shape)
    for _ in range(b.pick([1, 2, 3])):
        operation = b.pick(each for each in OPERATIONS if x.dtype in each.suits(b))
        x = b.bind(operation(x, *(b.operand(x.dtype, shape) for _ in range(operation.arity - 1))))
    b.share(x)


def constant(b):
    x = b.value(b.dtype(NUMBERS), b.shape())
    numbers = [0.0, 0.375, -2.5, 3.0, 1000.0] if x.dtype.floating else [0, 1, 2, 7, 127]
    numbers += [0.1, 1e-30] * (x.dtype == FLOAT32) + [-1, -128] * (x.dtype in SIGNED)
    number = b.pick(numbers)
    b.let(b.pick([x + number, x - number, x * number, x < number]))


def select(b):
    dtype, shape = b.dtype(), b.shape()
    b.let(where(b.operand(BOOL, shape), b.operand(dtype, shape), b.value(dtype, shape)))


def shift(b, sign):
    """The device shifts every lane by the same amount."""
    x = b.value(b.dtype(INTEGERS), b.shape())
    b.let(shifted(sign, x, b.below(x.dtype.bits).to(x.dtype)))


def bitcast(b):
    b.let(reinterpreted(b, b.value(b.dtype([INT16, INT32, *FLOATS]), b.shape())))


def function(b):
    b.require(not b.looping)
    transcend(b, b.pick(FUNCTIONS), b.value(b.dtype(_SINGLE if b.portable else FLOATS), b.shape()))


def sweep(b, dtype, column, row, line):
    """Every operation on every pair from `column` and `row`, and every cast of `line`."""
    for operation in OPERATIONS:
        if dtype in operation.suits(b):
            b.keep(operation(column, row) if operation.arity == 2 else operation(line))
    for target in ALL:
        if b.can_cast(dtype, target) and not (b.portable and target == BFLOAT16):
            b.keep(line.to(target))
    if dtype in INTEGERS:
        for sign in SHIFTS:
            b.keep(shifted(sign, line, literal(b.pick([1, 3, dtype.bits - 1]))))
    if dtype.floating and (dtype == FLOAT32 or not b.portable):
        for name in FUNCTIONS:
            transcend(b, name, line)
    if dtype.floating and not b.portable:
        fuse(b, column, row, b.bind(column * row * -1))
    if dtype == FLOAT32 and not b.portable:
        b.keep(truncated(line, FLOAT16))
        b.keep(truncated(line, BFLOAT16))


RECIPES = [
    *variants(chain) * 12,
    *variants(constant),
    *variants(select),
    *variants(shift, SHIFTS),
    *variants(bitcast),
    *variants(function),
]
