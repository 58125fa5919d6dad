"""The mathematical library, which upstream Triton declares and leaves to each compiler."""

import functools
import math
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from sim_npu.torch_backend.triton.dialect import arithmetic, special
from sim_npu.torch_backend.triton.dialect.semantic import Semantic

_Function = Callable[..., tl.tensor]


def _floats(s: Semantic, *operands: Any) -> tuple[tl.tensor, ...]:
    """In one shape, and in the type of the floats among the tensors, or else in float32."""
    dtypes = {x.dtype for x in operands if isinstance(x, tl.tensor) and x.dtype.is_floating()}
    dtype = tl.float64 if tl.float64 in dtypes else dtypes.pop() if len(dtypes) == 1 else tl.float32
    return s.broadcast_tensors(*(s.cast(s.to_tensor(each), dtype) for each in operands))


def _wide(s: Semantic, x: tl.tensor) -> tl.tensor:
    return x if x.dtype.is_fp64() else s.cast(x, tl.float32)


def _of_floats(function: _Function) -> _Function:
    return lambda s, *operands: function(s, *_floats(s, *operands))


def _classifying(test: _Function) -> _Function:
    return lambda s, x: test(s, arithmetic.floating(s, x))


def _in_float32(function: _Function, count: int = 1) -> _Function:
    """A constant or an integer is not rounded to 16 bits on its way in. The result is."""

    def call(s: Semantic, *operands: Any) -> tl.tensor:
        if len(operands) != count:
            raise TypeError(f"This function takes {count} operands, got {len(operands)}.")
        kind = _floats(s, *operands)[0].dtype
        wide = _floats(s, *(_wide(s, s.to_tensor(each)) for each in operands))
        return s.cast(function(s, *wide), kind)

    return call


def _libm(name: str, count: int = 1) -> _Function:
    return _in_float32(lambda s, *xs: s.extern(f"libm {name}", xs, xs[0].type), count)


_jit = functools.cache(triton.JITFunction)


def _lane_by_lane(function: Callable[..., Any]) -> _Function:
    """As one operation, so that what it computes on the way takes no room in the buffer."""

    def call(s: Semantic, *xs: tl.tensor) -> tl.tensor:
        if not xs[0].type.is_block():
            return s.generator.call_JitFunction(_jit(function), [*xs], {})
        return tl.map_elementwise(_jit(function), *xs, _semantic=s, _generator=s.generator)

    return call


def _magnitude(s: Semantic, x: Any) -> tl.tensor:
    return tl.abs(x, _semantic=s)


def _signbit(s: Semantic, x: tl.tensor) -> tl.tensor:
    return s.less_than(s.bitcast(x, tl.core.get_int_dtype(x.dtype.primitive_bitwidth, True)), 0)


def _relu(s: Semantic, x: Any) -> tl.tensor:
    return s.where(s.less_than(x, 0), 0, x)


def _to(dtype: tl.dtype, rounding: str) -> _Function:
    return lambda s, x: s.cast(_libm(rounding)(s, x), dtype)


def _bits_as(dtype: tl.dtype) -> _Function:
    return lambda s, x: s.bitcast(s.to_tensor(x), dtype)


_AS_IN_C = (
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cbrt", "cosh", "erfc", "exp10", "expm1"),
    *("lgamma", "log10", "log1p", "logb", "nearbyint", "rint", "round", "sinh", "tan", "tanh"),
    *("tgamma", "trunc"),
)
_AS_IN_C_OF_TWO = "atan2", "copysign", "fdim", "fmod", "hypot", "pow", "remainder"
_AS_IN_TL = "ceil", "cos", "erf", "exp", "exp2", "floor", "log", "log2", "rsqrt", "sin", "sqrt"
_DISTINCT: dict[str, _Function] = {
    **{name: _libm(name) for name in _AS_IN_C},
    **{name: _libm(name, 2) for name in _AS_IN_C_OF_TWO},
    **{name: _of_floats(arithmetic.unary(name)) for name in _AS_IN_TL},
    "abs": _magnitude,
    "relu": _relu,
    "add_rn": _in_float32(lambda s, x, y: s.add(x, y, False), 2),
    "sub_rn": _in_float32(lambda s, x, y: s.sub(x, y, False), 2),
    "mul_rn": _in_float32(lambda s, x, y: s.mul(x, y, False), 2),
    "div_rn": _in_float32(arithmetic.div_rn, 2),
    "fma": _in_float32(arithmetic.fma, 3),
    "reciprocal": _in_float32(lambda s, x: s.truediv(1.0, x)),
    "ldexp": _libm("scalb", 2),
    "erfinv": _in_float32(_lane_by_lane(special.erfinv)),
    "cyl_bessel_i0": _in_float32(_lane_by_lane(special.bessel_i0)),
    "nextafter": _of_floats(_lane_by_lane(special.nextafter)),
    "isnan": _classifying(lambda s, x: s.not_equal(x, x)),
    "isinf": _classifying(lambda s, x: s.equal(_magnitude(s, x), math.inf)),
    "finitef": _classifying(lambda s, x: s.less_than(_magnitude(s, x), math.inf)),
    "signbit": _of_floats(_signbit),
    "ilogb": _to(tl.int32, "logb"),
    "llrint": _to(tl.int64, "rint"),
    "llround": _to(tl.int64, "round"),
    "float_as_int": _bits_as(tl.int32),
    "int_as_float": _bits_as(tl.float32),
}
_FAST = "cos", "exp", "exp10", "log", "log10", "log2", "pow", "sin", "tan", "tanh"
_SYNONYMS = {
    **{f"fast_{name}f": name for name in _FAST},
    "fast_dividef": "div_rn",
    "fma_rn": "fma",
    "gamma": "tgamma",
    "isfinited": "finitef",
    "rcp_rn": "reciprocal",
    "scalbn": "ldexp",
    "sqrt_rn": "sqrt",
}
FUNCTIONS = _DISTINCT | {name: _DISTINCT[other] for name, other in _SYNONYMS.items()}
