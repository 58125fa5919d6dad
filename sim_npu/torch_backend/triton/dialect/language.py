"""Binds `triton.language` to the interpreter for good, and makes it Triton-Ascend's dialect.

The interpreter would bind and unbind it at each launch and each call, which takes milliseconds.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import triton.language as tl
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from sim_npu.torch_backend.triton import block_pointers, builder, extension, lanes, libdevice, speed
from sim_npu.torch_backend.triton.arithmetic import tensor

_MATHEMATICS = (
    *("ceil", "cos", "div_rn", "erf", "exp", "exp2", "floor", "log", "log2", "rsqrt", "sin"),
    *("sqrt", "sqrt_rn"),
)


def _block_size(shape: Sequence[int]) -> int:
    """Triton's own check, less its demand for powers of two."""
    if not all(isinstance(size, int) and size > 0 for size in shape):
        raise ValueError(f"A block's sizes must be positive constants, got {list(shape)}.")
    if math.prod(shape) > core.TRITON_MAX_TENSOR_NUMEL:
        limit = core.TRITON_MAX_TENSOR_NUMEL
        raise ValueError(f"A block holds at most {limit} elements, got {list(shape)}.")
    return math.prod(shape)


def _arange(start: int, end: int, **_: Any) -> tl.tensor:
    if not isinstance(start, int) or not isinstance(end, int):
        raise ValueError("The bounds of tl.arange must be constants. Mark them tl.constexpr.")
    size = _block_size([end - start])
    return tensor(np.arange(start, end), tl.int32, (size,))


def _number(value: tl.tensor) -> int:
    """As a loop's bound, or an offset."""
    if lanes.holds(value) and (accesses := builder.BUILDER.accesses):
        accesses.report_poison("takes a loop's bound or an offset")
    return int(value.handle.data.item())


def _method(function: JITFunction) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)


def _taking_16_bits(function: Callable[..., tl.tensor]) -> Callable[..., tl.tensor]:
    """Upstream has these functions only for float32 and float64."""

    def call(*operands: Any, **named: Any) -> tl.tensor:
        dtypes = {each.dtype for each in operands if isinstance(each, tl.tensor)}
        if dtypes.isdisjoint((tl.float16, tl.bfloat16)):
            return function(*operands, **named)
        wide = (each.to(tl.float32) if isinstance(each, tl.tensor) else each for each in operands)
        result = function(*wide, **named)
        return result.to(*dtypes) if len(dtypes) == 1 else result

    return call


def _add_cann() -> None:
    cann = ModuleType("triton.language.extra.cann")
    members = {"extension": extension, "libdevice": tl.extra.libdevice}
    vars(cann).update(members, __path__=[])
    for name in ("cann", "ascend"):  # The second is its name in earlier releases.
        setattr(tl.extra, name, cann)
        package = f"triton.language.extra.{name}"
        sys.modules[package] = cann
        sys.modules.update({f"{package}.{member}": each for member, each in members.items()})
    for name in ("insert_slice", "extract_slice", "get_element", "compile_hint", "multibuffer"):
        setattr(tl, name, getattr(extension, name))


def install() -> None:
    builder.install()
    speed.install()
    interpreter._patch_lang(install)  # It binds the modules among this function's globals.
    core.validate_block_shape = _block_size
    type(interpreter.interpreter_semantic).arange = staticmethod(_arange)
    tl.tensor.__index__ = _number
    tl.static_range = functools.partial(tl.range)  # Another object: its counter stays a constant.
    for name, member in list(vars(tl.tensor).items()):
        if isinstance(member, JITFunction):  # Such as `x.sum()`, which the compiler binds itself.
            setattr(tl.tensor, name, _method(member))
    for name in _MATHEMATICS:
        function = _taking_16_bits(getattr(tl.math, name))
        for owner in (tl, tl.math, tl.tensor):
            if hasattr(owner, name):
                setattr(owner, name, function)
    for name in ("extract_slice", "insert_slice", "get_element", "sort"):
        setattr(extension, name, lanes.following(getattr(extension, name), name))
    lanes.install()
    block_pointers.install()
    speed.shorten_arithmetic()
    libdevice.install()
    _add_cann()
    # A kernel's `cache_key` refuses to hash any function but a kernel or a builtin.
    for module in (tl, tl.math, tl.extra.libdevice, extension):
        for member in vars(module).values():
            if inspect.isfunction(member) or isinstance(member, functools.partial):
                setattr(member, core.TRITON_BUILTIN, True)
