"""The names that a kernel can call: those that Triton-Ascend changes, and those that it adds."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

import triton.language as tl
from triton.language import core
from triton.language.extra import libdevice as declared

from sim_npu.torch_backend.triton.dialect import (
    arithmetic,
    block_pointers,
    blocks,
    libdevice,
    memory,
    reductions,
)
from sim_npu.torch_backend.triton.dialect.semantic import Semantic, plain

_Functions = dict[str, Callable[..., Any]]


def _builtin(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function of the semantic and of plain values one that a kernel can call."""

    def call(*args: Any, _semantic: Semantic, **named: Any) -> Any:
        named = {name: plain(value) for name, value in named.items()}
        return function(_semantic, *map(plain, args), **named)

    return core.builtin(call)


def _builtins(functions: _Functions) -> _Functions:
    return {name: _builtin(function) for name, function in functions.items()}


def _missing(name: str, advice: str) -> Callable[..., NoReturn]:
    return lambda s, *_, **__: s.unsupported(name, advice)


def _of_the_hardware(module: str, *names: str) -> _Functions:
    advice = "It needs the device's own cores and buffers."
    return {name: _missing(f"{module}.{name}", advice) for name in names}


def _compile_hint(s: Semantic, ptr: tl.tensor, hint_name: str, hint_val: Any = None) -> None:
    """Advice to the compiler, which changes no result."""
    if not isinstance(hint_name, str):
        raise TypeError(f"A hint's name is a string, got {hint_name!r}.")


def _multibuffer(s: Semantic, src: tl.tensor, size: int) -> None:
    """Asks the compiler to overlap copies with arithmetic, which changes no result."""
    if size != 2:
        raise ValueError(f"multibuffer makes two buffers, got {size}.")


def _scope(s: Semantic, core_mode: str, **hints: Any) -> contextlib.nullcontext[None]:
    """Says which kind of core runs some statements, which changes no result."""
    if core_mode not in ("cube", "vector"):
        raise ValueError(f'core_mode must be "cube" or "vector", got {core_mode!r}.')
    return contextlib.nullcontext()


def _parallel(s: Semantic, *_: Any, **__: Any) -> NoReturn:
    """The generator reads it as `tl.range`."""
    raise TypeError("parallel is only for the head of a for loop.")


class _Choices:
    """Stands for an enumeration that only functions which are not modelled take."""

    __module__ = "triton.language.extra.cann"  # A kernel may use a global that is from there.

    def __getattr__(self, name: str) -> str:
        if name.startswith("_"):
            raise AttributeError(name)
        return name


_UNARY = "cos", "erf", "exp", "exp2", "floor", "log", "log2", "rsqrt", "sin", "sqrt"
_ATOMICS = [f"atomic_{kind}" for kind in ("add", "and", "max", "min", "or", "xor")]
_BETWEEN_CORES = "sync_block_all", "sync_block_set", "sync_block_wait"
_OF_THE_HARDWARE = (
    *(*_BETWEEN_CORES, "sub_vec_id", "sub_vec_num", "debug_barrier", "custom", "fixpipe", "copy"),
    *("copy_from_ub_to_l1", "index_put", "gather_out_to_ub", "scatter_ub_to_out"),
)
_ENUMERATIONS = (
    *("CORE", "MODE", "PIPE", "SYNC_IN_VF", "ascend_address_space", "FixpipeDMAMode"),
    *("FixpipeDualDstMode", "FixpipePreQuantMode", "FixpipePreReluMode"),
)

_LANGUAGE = _builtins(
    {
        **{name: arithmetic.unary(name) for name in _UNARY},
        "sqrt_rn": arithmetic.unary("precise_sqrt"),
        "sigmoid": arithmetic.sigmoid,
        "ceil": arithmetic.ceil,
        "cdiv": arithmetic.cdiv,
        "div_rn": arithmetic.div_rn,
        "fdiv": arithmetic.fdiv,
        "fma": arithmetic.fma,
        "umulhi": arithmetic.umulhi,
        "cast": arithmetic.cast,
        "dot_scaled": arithmetic.dot_scaled,
        "load": memory.load,
        "store": memory.store,
        "make_block_ptr": block_pointers.make_block_ptr,
        "advance": block_pointers.advance,
        "make_tensor_descriptor": block_pointers.make_tensor_descriptor,
        "cat": blocks.cat,
        "flip": blocks.flip,
        "sort": blocks.sort,
        "topk": blocks.topk,
        "histogram": blocks.histogram,
        "reduce": reductions.reduce,
        "associative_scan": reductions.associative_scan,
        "sum": reductions.total,
        "cumsum": reductions.cumsum,
        "cumprod": reductions.cumprod,
        "max": reductions.extreme(tl.max, Semantic.maximum),
        "min": reductions.extreme(tl.min, Semantic.minimum),
    }
)
core.must_use_result(_LANGUAGE["advance"], "Assign the block pointer that tl.advance returns.")
_SLICES = _builtins(
    {
        "extract_slice": blocks.extract_slice,
        "insert_slice": blocks.insert_slice,
        "get_element": blocks.get_element,
    }
)
_EXTENSION = _SLICES | _builtins(
    {
        "cast": arithmetic.cast,
        "flip": blocks.flip,
        "sort": blocks.sort_any_axis,
        "index_select_simd": memory.index_select_simd,
        "compile_hint": _compile_hint,
        "multibuffer": _multibuffer,
        "parallel": _parallel,
        "scope": _scope,
        **_of_the_hardware("extension", *_OF_THE_HARDWARE),
    }
)
_LIBDEVICE = _builtins(
    {
        name: _missing(f"libdevice.{name}", "Write it with tl's operations.")
        for name, _ in inspect.getmembers(declared, inspect.isfunction)
    }
    | libdevice.FUNCTIONS
) | {name: _EXTENSION[name] for name in ("flip", "index_select_simd")}
_FORMERLY_IN_TL = *_SLICES, *_BETWEEN_CORES, "compile_hint", "multibuffer", "parallel"
_METHODS = {name: each for name, each in _LANGUAGE.items() if name in vars(tl.tensor)}
_DESCRIPTOR = {
    "load": memory.load_described,
    **{name: memory.write_described(getattr(tl, name)) for name in ("store", *_ATOMICS)},
    **{
        name: _missing(f"tensor_descriptor.{name}", "Use tl.load and tl.store.")
        for name in ("gather", "scatter")
    },
}
_MEMBERS: list[tuple[Any, _Functions]] = [
    (tl, _LANGUAGE | {name: _EXTENSION[name] for name in _FORMERLY_IN_TL}),
    (tl, {"tanh": _LIBDEVICE["tanh"]}),
    (tl.math, {"tanh": _LIBDEVICE["tanh"]}),
    (core, {"advance": _LANGUAGE["advance"]}),
    (tl.tensor, _METHODS | _SLICES),
    (tl.tensor, {"to": _LANGUAGE["cast"], "__getitem__": _builtin(blocks.subscript)}),
    (block_pointers.BlockPointer, {name: _LANGUAGE[name] for name in ("advance", "store")}),
    (block_pointers.Descriptor, _builtins(_DESCRIPTOR)),
    (declared, _LIBDEVICE),
]


def _members() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    return ((owner, *member) for owner, members in _MEMBERS for member in members.items())


SUBSTITUTES = {
    id(vars(owner)[name]): ours for owner, name, ours in _members() if name in vars(owner)
}
"""Our function for each of Triton's that it stands in for, by the identity of Triton's."""
PARALLEL = _EXTENSION["parallel"]
BUFFERS = _builtins(_of_the_hardware("buffer", "alloc", "subview", "to_buffer", "to_tensor"))


def install() -> None:
    """Adds what Triton lacks. What it has keeps its name, and is substituted where it is called."""
    for owner, name, ours in _members():
        if name not in vars(owner):
            setattr(owner, name, ours)
    extension = ModuleType("triton.language.extra.cann.extension")
    vars(extension).update(_EXTENSION, gather=tl.gather, **dict.fromkeys(_ENUMERATIONS, _Choices()))
    members = {"extension": extension, "libdevice": declared}
    cann = ModuleType("triton.language.extra.cann")
    vars(cann).update(members, __path__=[])
    for name in ("cann", "ascend"):  # The second is its name in earlier releases.
        setattr(tl.extra, name, cann)
        package = f"triton.language.extra.{name}"
        sys.modules[package] = cann
        sys.modules.update({f"{package}.{member}": each for member, each in members.items()})
