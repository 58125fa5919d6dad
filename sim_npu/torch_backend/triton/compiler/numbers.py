"""Operations that work lane by lane: what each computes, and when its result is undefined."""

import ctypes
import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np

from sim_npu.torch_backend.triton.compiler.blocks import (
    Builder,
    Lanes,
    Rule,
    bounded,
    held,
    unsupported,
)
from sim_npu.torch_backend.triton.compiler.code import Term
from sim_npu.torch_backend.triton.compiler.ir import Op, Type
from sim_npu.torch_backend.triton.compiler.shared import ADDRESS

Function = Callable[..., Term]
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
_INTEGER_TESTS = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_FLOAT_TESTS = (
    *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord"),
    *("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
)
_SLOW = 25
"""The cost of a division, or of a call to the C library."""


def widened(x: Term, element: str) -> Term:
    """A lane as it is computed with."""
    if element == "f16":
        return x.cast("bitcast", "half").cast("fpext", "float")
    return (x.cast("zext", "i32") << 16).cast("bitcast", "float") if element == "bf16" else x


def rounded(x: Term, element: str) -> Term:
    """A result as it is held: a float goes to the nearest, or at a tie to the even one."""
    if element not in FLOATS:
        return x
    x = x.cast("fpext", "double") if element == "f64" else x.cast("fptrunc", "float")
    if element == "f16":
        return x.cast("fptrunc", "half").cast("bitcast", "i16")
    if element == "bf16":
        bits = x.cast("bitcast", "i32")
        nearest = x.compare("uno", x).choose(bits | 1 << 22, bits + 0x7FFF + (bits >> 16 & 1))
        return (nearest >> 16).cast("trunc", "i16")
    return x


def _instruction(name: str) -> Function:
    return lambda x, y: x.apply(name, y)


def _intrinsic(name: str) -> Function:
    return lambda x, *rest: x.intrinsic(name, *rest)


def _division(name: str) -> Function:
    """The host traps on a divisor of 0, which gives 0 here, and may on -1."""

    def divide(x: Term, y: Term) -> Term:
        if name.startswith("s"):
            x, y = y.eq(-1).choose(x.like(0) - x, x), y.eq(-1).choose(y.like(1), y)
        return y.eq(0).choose(x.like(0), x.apply(name, y.eq(0).choose(y.like(1), y)))

    return divide


def _shift(name: str) -> Function:
    """By the width or more, every bit is shifted out."""

    def shift(x: Term, y: Term) -> Term:
        last = int(x.type[1:]) - 1
        result = x.apply(name, y.intrinsic("umin", last))
        return result if name == "ashr" else y.compare("ule", last).choose(result, 0)

    return shift


def _high_half(x: Term, y: Term) -> Term:
    bits = int(x.type[1:])
    product = x.cast("zext", f"i{2 * bits}") * y.cast("zext", f"i{2 * bits}")
    return (product >> bits).cast("trunc", x.type)


def _from_library(name: str) -> Function:
    """Computed in double precision."""
    return lambda *xs: xs[0].code.call("double", name, *(x.cast("fpext", "double") for x in xs))


_PLAIN: dict[str, Function] = {
    "arith.addi": lambda x, y: x | y if x.type == "i1" else x + y,
    **{f"arith.{name}i": _instruction(name) for name in ("sub", "mul", "and", "or", "xor")},
    **{f"arith.{x}f": _instruction(f"f{x}") for x in ("add", "sub", "mul", "div", "rem")},
    **{f"arith.{x}{sign}i": _division(sign + x) for x in ("div", "rem") for sign in "su"},
    **{f"arith.{x}{sign}i": _intrinsic(sign + x) for x in ("max", "min") for sign in "su"},
    **{f"arith.{x}f": _intrinsic(x) for x in ("maxnum", "minnum", "maximum", "minimum")},
    **{f"math.{x}": _intrinsic(x) for x in ("exp", "exp2", "log", "log2", "sin", "cos")},
    **{f"math.{x}": _intrinsic(x) for x in ("sqrt", "floor", "ceil", "fma")},
    "arith.shli": _shift("shl"),
    "arith.shrui": _shift("lshr"),
    "arith.shrsi": _shift("ashr"),
    "arith.negf": lambda x: x.code.do(x.type, f"fneg {x}"),
    "arith.extf": lambda x: x,
    "arith.truncf": lambda x: x,
    "math.absf": _intrinsic("fabs"),
    "math.absi": lambda x: x.intrinsic("smax", x.like(0) - x),
    "math.erf": _from_library("erf"),
    "math.rsqrt": lambda x: x.like(1).apply("fdiv", x.intrinsic("sqrt")),
    "tt.precise_divf": _instruction("fdiv"),
    "tt.precise_sqrt": _intrinsic("sqrt"),
    "tt.mulhiui": _high_half,
}
"""Each takes `widened` lanes, and its result is then `rounded`."""
_SLOW_ONES = ("div", "rem", "exp", "log", "sin", "cos", "erf", "sqrt")


def combine(name: str, element: str, *lanes: Term) -> Term:
    """One of the plain operations, on lanes as they are held."""
    return rounded(_PLAIN[name](*(widened(each, element) for each in lanes)), element)


_Test = Callable[[Term, Term, int], Term]
"""Of a clean operand. It is given that, the result and the operand's position."""


def _fixes(op: Op) -> _Test | None:
    """Whether the other operand makes no difference."""
    element = op.results[0].type.element
    match op.name.removeprefix("arith."):
        case "andi" | "muli":
            return lambda x, *_: x.eq(0)
        case "mulf":
            return lambda x, result, _: (
                widened(x, element).compare("oeq", 0) & widened(result, element).compare("ord", 0)
            )
        case "ori" if element == "i1":
            return lambda x, *_: x
    return None


def _bounds(op: Op) -> _Test | None:
    """Whether the result is a valid index. PyTorch's operators go by the same rules."""
    match op.name.removeprefix("arith."):
        case "remsi" | "remui":
            return lambda _, result, position: (result >= 0) & position
        case "minsi" | "maxsi" | "minui" | "maxui":
            return lambda x, result, _: x.eq(result)
        case "andi" if op.results[0].type.element != "i1":
            return lambda x, *_: x >= 0
    return None


def _with_taint(b: Builder, op: Op, result: Lanes, inputs: tuple[Lanes, ...]) -> Lanes:
    taint, fixes, bounds = b.worst(*(each.taint for each in inputs)), _fixes(op), _bounds(op)
    if taint and (fixes or bounds):

        def settle(worst: Term, value: Term, x: Term, y: Term, of_x: Term, of_y: Term) -> Term:
            for test, then in ((bounds, bounded(worst)), (fixes, worst.like(0))):
                if test:
                    holds = test(x, value, 0) & of_x.eq(0) | test(y, value, 1) & of_y.eq(0)
                    worst = holds.choose(then, worst)
            return worst

        cost = taint.cost + result.cost + 1
        taint = b.map(taint.type, settle, taint, result, *inputs, *map(b.taint_of, inputs))
        taint.cost = cost if taint.type.shape else 0  # The rest is part of those two.
    return result.tainted(taint)


def _computed(b: Builder, op: Op, function: Function, *inputs: Lanes, cost: int = 1) -> Lanes:
    type = op.results[0].type

    def compute(*lanes: Term) -> Term:
        wide = (widened(x, each.type.element) for x, each in zip(lanes, inputs, strict=True))
        return rounded(function(*wide), type.element)

    return _with_taint(b, op, b.map(type, compute, *inputs, cost=cost), inputs)


def _plain(b: Builder, op: Op, *inputs: Lanes) -> Lanes:
    cost = _SLOW if any(word in op.name for word in _SLOW_ONES) else 1
    return _computed(b, op, _PLAIN[op.name], *inputs, cost=cost)


def library(b: Builder, op: Op, name: str, *inputs: Lanes) -> Lanes:
    if not hasattr(ctypes.CDLL(None), name):
        raise unsupported(op, f"the function {name}")
    return _computed(b, op, _from_library(name), *inputs, cost=_SLOW)


def _compare(b: Builder, op: Op, *inputs: Lanes) -> Lanes:
    tests = _FLOAT_TESTS if op.name == "arith.cmpf" else _INTEGER_TESTS
    test = tests[int(op.attribute("predicate"))]
    return _computed(b, op, lambda x, y: x.compare(test, y), *inputs)


def _clamp(b: Builder, op: Op, *inputs: Lanes) -> Lanes:
    most, least = (
        ("maxnum", "minnum") if op.attribute("propagateNan") == "0" else ("maximum", "minimum")
    )
    return _computed(
        b, op, lambda x, low, high: x.intrinsic(most, low).intrinsic(least, high), *inputs
    )


def _select(b: Builder, op: Op, condition: Lanes, *arms: Lanes) -> Lanes:
    """Either arm is a valid value, so an undefined condition counts as bounded."""
    result, taint = b.map(op.results[0].type, Term.choose, condition, *arms), None
    if any(each.taint for each in arms):
        taints = [*map(b.taint_of, arms)]
        taint = b.map(taints[0].type, Term.choose, condition, *taints)
    if chooser := b.bounded(condition.taint):  # A scalar may choose between blocks.
        chooser = b.map(Type(result.type.shape, "i8"), lambda lane: lane, chooser)
    return result.tainted(b.worst(taint, chooser))


def _resize(name: str, b: Builder, op: Op, x: Lanes) -> Lanes:
    return _computed(b, op, lambda lane: lane.cast(name, held(op.results[0].type)), x)


def _to_float(name: str, b: Builder, op: Op, x: Lanes) -> Lanes:
    type = "double" if op.results[0].type.element == "f64" else "float"
    return _computed(b, op, lambda lane: lane.cast(name, type), x)


def _to_integer(name: str, b: Builder, op: Op, x: Lanes) -> Lanes:
    """It saturates at 32 bits or more, and a narrower type then keeps the low bits."""
    type = op.results[0].type
    wide, name = (type.element, name) if type.itemsize >= 4 else ("i32", "fptosi")

    def convert(lane: Term) -> Term:
        intrinsic = f"llvm.{name}.sat.{wide}.{'f64' if lane.type == 'double' else 'f32'}"
        return b.code.call(wide, intrinsic, lane).cast("trunc", type.element)

    return _computed(b, op, convert, x, cost=4)


def _between_floats(b: Builder, op: Op, x: Lanes) -> Lanes:
    type = op.results[0].type
    if op.attribute("rounding") != "0":
        return _computed(b, op, lambda lane: lane, x)

    def towards_zero(lane: Term) -> Term:
        exact = widened(lane, x.type.element)
        near = rounded(exact, type.element)
        size = widened(near, type.element).cast("fpext", exact.type).intrinsic("fabs")
        bits = near.cast("bitcast", f"i{8 * type.itemsize}")
        overshot = size.compare("ogt", exact.intrinsic("fabs"))
        return overshot.choose(bits - 1, bits).cast("bitcast", near.type)

    return b.map(type, towards_zero, x, cost=4).tainted(x.taint)


def _reinterpret(b: Builder, op: Op, x: Lanes) -> Lanes:
    type = op.results[0].type

    def convert(lane: Term) -> Term:
        if type.is_pointer:
            return lane.wide()
        return lane & ADDRESS if x.type.is_pointer else lane.cast("bitcast", held(type))

    return b.map(type, convert, x).tainted(x.taint)


def _add_to_pointer(b: Builder, op: Op, pointer: Lanes, offset: Lanes) -> Lanes:
    size = Type((), pointer.type.element[1:]).itemsize
    return _computed(b, op, lambda at, n: at + n.wide(signed=True) * size, pointer, offset)


def _constant(b: Builder, op: Op) -> Lanes:
    """`ub.poison` stands where no path leads, so any value will do for it."""
    type = op.results[0].type
    text = op.attribute("value").removeprefix("dense<").removesuffix(">")
    if op.name == "ub.poison":
        bits = 0
    elif type.is_float and not text.startswith("0x"):
        bits = np.array(float(text), FLOATS[type.element]).view(f"u{type.itemsize}").item()
    else:
        bits = ("false", "true").index(text) if text.isalpha() else int(text, 0)
    number = b.code.number(bits, f"i{8 * type.itemsize}" if type.is_float else held(type))
    return Lanes.of(type, number.cast("bitcast", held(type)))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_PLAIN, _plain),
    **dict.fromkeys(("arith.cmpi", "arith.cmpf"), _compare),
    **dict.fromkeys(("arith.constant", "ub.poison"), _constant),
    **dict.fromkeys(
        ("arith.bitcast", "tt.bitcast", "tt.int_to_ptr", "tt.ptr_to_int"), _reinterpret
    ),
    **{f"arith.{x}": functools.partial(_to_float, x) for x in ("sitofp", "uitofp")},
    **{f"arith.{x}": functools.partial(_to_integer, x) for x in ("fptosi", "fptoui")},
    "arith.extsi": functools.partial(_resize, "sext"),
    "arith.extui": functools.partial(_resize, "zext"),
    "arith.trunci": functools.partial(_resize, "trunc"),
    "arith.select": _select,
    "tt.addptr": _add_to_pointer,
    "tt.clampf": _clamp,
    "tt.fp_to_fp": _between_floats,
}
