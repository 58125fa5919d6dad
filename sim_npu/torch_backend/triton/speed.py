"""Remembers what Triton works out afresh for every value, which dominates a small kernel's time.

The compiler makes each value once. The interpreter makes it in every program of every launch.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from sim_npu.torch_backend.triton.builder import ORIGIN
from sim_npu.torch_backend.triton.lanes import POISON

_SHAPES_KEPT = _VALUES_KEPT = 4096
_LARGEST_KEPT = 1 << 13
_PLAIN = frozenset(map(np.dtype, ("float32", "int32", "int64")))
_PURE = """
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __floordiv__ __mod__ __and__ __or__ __lt__
    __le__ __gt__ __ge__ __getitem__ to
"""

_values: dict[Any, tuple[Any, Any]] = {}


def _identity(operand: Any) -> Any:
    """Raises `TypeError` for an operand that is unlikely to come again."""
    kind = type(operand)
    if kind is tl.tensor:
        if operand.handle.data.dtype.kind not in "bi":  # Data, or a pointer to it.
            raise TypeError
        return id(operand)
    if kind is tl.constexpr:
        return _identity(operand.value)
    if kind in (tuple, list, tl.tuple):
        return tuple(map(_identity, operand))
    if kind is slice and operand == slice(None):
        return ":"
    if kind not in (int, bool, tl.dtype, type(None)):
        raise TypeError
    return kind, operand


def remembering(function: Callable[..., Any]) -> Callable[..., Any]:
    """Indices and masks are mostly the same in each program and turn of a loop, and never change.

    So the same operands give the same object, which in turn is the same operand.
    """

    @functools.wraps(function)
    def call(*operands: Any, **options: Any) -> Any:
        try:
            key = None if options else (function, *map(_identity, operands))
        except TypeError:
            key = None
        if known := _values.get(key):
            return known[0]
        result = function(*operands, **options)
        if key and type(result) is tl.tensor and result.handle.data.size <= _LARGEST_KEPT:
            if len(_values) >= _VALUES_KEPT:
                _values.clear()
            _values[key] = result, operands  # Held, so that no other operand gets their ids.
        return result

    return call


def _direct(method: Callable[..., Any], function: Any) -> Callable[..., Any]:
    """Operands that need no promotion go straight to NumPy, which broadcasts as Triton does."""

    def call(a: Any, b: Any) -> Any:
        if type(b) is not tl.tensor or POISON in a.handle.attr or POISON in b.handle.attr:
            return method(a, b)
        x, y = a.handle.data, b.handle.data
        if a.dtype.is_ptr() and function is np.add and y.dtype.kind == "i":
            y = y.astype(np.uint64) * np.uint64(max(a.dtype.element_ty.primitive_bitwidth // 8, 1))
        elif x.dtype != y.dtype or x.dtype not in _PLAIN:
            return method(a, b)
        result = interpreter.TensorHandle(function(x, y), a.handle.dtype)
        if ORIGIN in a.handle.attr:
            result.attr[ORIGIN] = a.handle.attr[ORIGIN]
        if not b.type.is_block() or (a.type.is_block() and result.data.shape == x.shape):
            return tl.tensor(result, a.type)
        return tl.tensor(result, tl.block_type(a.dtype, list(result.data.shape)))

    return call


def shorten_arithmetic() -> None:
    """Once the language is bound to the interpreter."""
    for name, function in (("__add__", np.add), ("__sub__", np.subtract), ("__mul__", np.multiply)):
        setattr(tl.tensor, name, _direct(getattr(tl.tensor, name), function))
    for name in _PURE.split():
        setattr(tl.tensor, name, remembering(getattr(tl.tensor, name)))
    tl.arange = remembering(tl.arange)
    semantic = interpreter.interpreter_semantic
    convert, constant = semantic.to_tensor, remembering(semantic.to_tensor)
    semantic.to_tensor = lambda x, *a, **k: (constant if type(x) is int else convert)(x, *a, **k)
    semantic.broadcast_impl_shape = remembering(semantic.broadcast_impl_shape)


def install() -> None:
    make_type, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    types: dict[Any, dict[str, Any]] = {}

    def block_type(self: Any, element_ty: Any, shape: Any) -> None:
        sizes = shape.values if isinstance(shape, tl.tuple) else shape
        # The entry holds the element type, so its id cannot be used again.
        key = id(element_ty), *(n.value if isinstance(n, tl.constexpr) else n for n in sizes)
        if known := types.get(key):
            return vars(self).update(known)
        make_type(self, element_ty, shape)
        if len(types) >= _SHAPES_KEPT:
            types.clear()
        types[key] = vars(self).copy()

    @functools.lru_cache(_SHAPES_KEPT)
    def blank(shape: tuple[int, ...]) -> dict[str, Any]:
        value = object.__new__(tl.tensor)
        make_tensor(value, None, tl.block_type(tl.int32, list(shape)) if shape else tl.int32)
        return vars(value)

    def tensor(self: Any, handle: Any, type: Any) -> None:
        shape = tuple(type.shape) if type.is_block() else ()
        vars(self).update(blank(shape), handle=handle, type=type, dtype=type.scalar)

    semantic = interpreter.interpreter_semantic
    broadcast_unequal = semantic.broadcast_impl_value

    def broadcast(lhs: Any, rhs: Any) -> tuple[Any, Any]:
        if lhs.shape is rhs.shape:
            return lhs, rhs
        if lhs.shape and not rhs.shape:  # As for each load's `other`.
            return lhs, semantic.broadcast_impl_shape(rhs, lhs.shape)
        return broadcast_unequal(lhs, rhs)

    semantic.broadcast_impl_value = broadcast
    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor
    interpreter.TensorHandle.__post_init__ = lambda self: None  # It only checks the item size.
