"""The mathematical library, which upstream Triton declares and leaves to each compiler."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import interpreter_semantic

from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend.triton.arithmetic import shape_of, tensor
from sim_npu.torch_backend.triton.lanes import following

_AS_IN_NUMPY = (
    *("abs", "cbrt", "ceil", "copysign", "cos", "cosh", "exp", "exp2", "expm1", "floor", "fmod"),
    *("hypot", "isinf", "isnan", "log", "log10", "log1p", "log2", "reciprocal", "rint"),
    *("signbit", "sin", "sinh", "sqrt", "tan", "tanh", "trunc"),
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    **{f"fast_{name}f": getattr(np, name) for name in ("exp", "log", "log2", "sin", "cos", "tanh")},
    **dict.fromkeys(("div_rn", "fast_dividef"), np.divide),
    **dict.fromkeys(("finitef", "isfinited"), np.isfinite),
    **dict.fromkeys(("pow", "fast_powf"), np.power),
    "add_rn": np.add,
    "sub_rn": np.subtract,
    "mul_rn": np.multiply,
    "sqrt_rn": np.sqrt,
    "nearbyint": np.rint,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "exp10": lambda x: 10**x,
    "fma": lambda x, y, z: x * y + z,
    "ldexp": lambda x, n: x * np.exp2(n),
    "relu": lambda x: np.maximum(x, 0),
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def _elementwise(function: Callable[..., Any]) -> Callable[..., tl.tensor]:
    """Computes in float64, and rounds to the type of the first operand that is a tensor."""

    def call(*operands: Any) -> tl.tensor:
        values = [interpreter_semantic.to_tensor(operand) for operand in operands]
        typed = next((each for each in operands if isinstance(each, tl.tensor)), values[0])
        result = function(*(value.handle.data.astype(np.float64) for value in values))
        shape = np.broadcast_shapes(*map(shape_of, values))
        return tensor(result, tl.int1 if result.dtype == bool else typed.dtype, shape)

    return call


def _missing(name: str, *_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(f"libdevice.{name} is not modelled. Write it with tl's operations.")


def install() -> None:
    for name, _ in inspect.getmembers(libdevice, inspect.isfunction):
        setattr(libdevice, name, functools.partial(_missing, name))
    for name, function in _FUNCTIONS.items():
        setattr(libdevice, name, following(_elementwise(function)))
    tl.extra.libdevice = libdevice
    tl.math.tanh = tl.tanh = libdevice.tanh
