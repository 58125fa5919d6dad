"""The interpreter's builder, with every load, store and atomic operation checked."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import interpreter as native
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from sim_npu.torch_backend.triton import arithmetic, lanes

if TYPE_CHECKING:
    from sim_npu.torch_backend.triton.accesses import Accesses

ORIGIN = "sim_npu.origin"
"""The attribute of a pointer's handle that holds the `Region` it was computed from."""


def _keeping_origin(name: str, position: int = 0) -> Callable[..., TensorHandle]:
    method = getattr(interpreter.InterpreterBuilder, name)

    def create(self: Any, *args: Any) -> TensorHandle:
        result = method(self, *args)
        if origin := args[position].attr.get(ORIGIN):
            result.attr[ORIGIN] = origin
        return result

    return create


def _lanes(pointers: TensorHandle, value: TensorHandle) -> np.ndarray:
    data, shape = value.data, pointers.data.shape
    return data if data.shape == shape else np.broadcast_to(data, shape)


def _bits(data: np.ndarray) -> np.ndarray:
    """The interpreter's native code knows only NumPy's own dtypes."""
    return data.view(f"u{data.itemsize}")


def _load(addresses: np.ndarray, live: np.ndarray, rest: np.ndarray) -> np.ndarray:
    bits = _bits(rest)
    return native.load(addresses, live, bits, bits.dtype).view(rest.dtype)


class Builder(arithmetic.Arithmetic):
    accesses: "Accesses | None" = None
    """Those of the kernel that is running."""

    create_addptr = _keeping_origin("create_addptr")
    create_bitcast = _keeping_origin("create_bitcast")
    create_broadcast = _keeping_origin("create_broadcast")
    create_expand_dims = _keeping_origin("create_expand_dims")
    create_reshape = _keeping_origin("create_reshape")
    create_splat = _keeping_origin("create_splat", 1)
    create_trans = _keeping_origin("create_trans")

    def create_int_to_ptr(self, value: TensorHandle, dtype: Any) -> TensorHandle:
        return arithmetic.handle(value.data, dtype)

    def begin(self, accesses: "Accesses | None") -> None:
        self.__class__, self.accesses = Builder, accesses

    def _admit(
        self, pointers: TensorHandle, mask: TensorHandle, *, writes: bool
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The lanes that may go ahead, and those that stray."""
        assert self.accesses is not None, "Only a running kernel has pointers."
        dtype = arithmetic.numpy_dtype(pointers.get_element_ty())
        live, origin = _lanes(pointers, mask).astype(bool, copy=False), pointers.attr.get(ORIGIN)
        if lanes.POISON in pointers.attr and (live & lanes.of(pointers)).any():
            self.accesses.report_poison(f"{'stores' if writes else 'loads'} by an address")
            live = live & ~lanes.of(pointers)
        stray = self.accesses.admit(pointers.data, live, origin, dtype, writes=writes)
        return (live, None) if stray is None else (live & ~stray, stray)

    def _loaded(self, result: TensorHandle, pointers: TensorHandle, live: np.ndarray) -> Any:
        """Gives `result` the poison that the last access found."""
        assert self.accesses is not None
        if (poison := self.accesses.poison_at(pointers.data, live)) is not None:
            self.__class__ = _Follower
        return lanes.mark(result, poison)

    def _updated(self, old: Any, pointers: Any, value: Any, live: Any, keeps: bool = True) -> Any:
        """After an atomic operation. Unless it `keeps` something of `old`, it is an exchange."""
        assert self.accesses is not None
        self._loaded(old, pointers, live)
        self.accesses.mark(pointers.data, live, lanes.of(value) | (lanes.of(old) & keeps))
        return old

    def create_masked_load(
        self, pointers: TensorHandle, mask: TensorHandle, other: Any, *_: Any, **__: Any
    ) -> TensorHandle:
        element = pointers.get_element_ty()
        dtype = arithmetic.numpy_dtype(element)
        live, stray = self._admit(pointers, mask, writes=False)
        rest = np.zeros(live.shape, dtype) if other is None else _lanes(pointers, other)
        data = _load(pointers.data, live, rest.astype(dtype, copy=False))
        if stray is not None:
            data[stray] = np.nan if element.is_floating() else 0
        result = self._loaded(TensorHandle(data, element), pointers, live)
        if other is not None and lanes.POISON in other.attr:
            lanes.mark(result, lanes.of(result) | (lanes.of(other) & ~live))
        return result

    def create_masked_store(
        self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *_: Any
    ) -> None:
        assert self.accesses is not None
        live, _stray = self._admit(pointers, mask, writes=True)
        dtype = arithmetic.numpy_dtype(pointers.get_element_ty())
        data = np.ascontiguousarray(_lanes(pointers, value), dtype)
        self.accesses.check_stored(data, live)
        native.store(pointers.data, _bits(data), live)
        self.accesses.mark(pointers.data, live, value.attr.get(lanes.POISON))

    def create_atomic_rmw(
        self, op: Any, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any
    ) -> TensorHandle:
        live, _ = self._admit(pointers, mask, writes=True)
        if value.dtype.scalar.is_bf16() and op == ir.ATOMIC_OP.FADD:
            old = TensorHandle(_add(pointers.data, _lanes(pointers, value), live), tl.bfloat16)
        else:
            old = super().create_atomic_rmw(op, pointers, value, TensorHandle(live, tl.int1), *rest)
        return self._updated(old, pointers, value, live, op != ir.ATOMIC_OP.XCHG)

    def create_atomic_cas(
        self, pointers: TensorHandle, expected: TensorHandle, value: TensorHandle, *rest: Any
    ) -> TensorHandle:
        live, _ = self._admit(pointers, self.get_int1(True), writes=True)
        operands = (
            TensorHandle(pointers.data[live], pointers.dtype),
            *(TensorHandle(_bits(each.data[live]), each.dtype) for each in (expected, value)),
        )
        old = np.zeros_like(_bits(value.data))
        old[live] = super().create_atomic_cas(*operands, *rest).data
        seen = TensorHandle(old.view(value.data.dtype), value.dtype.scalar)
        return self._updated(seen, pointers, value, live)


_Follower = lanes.follower(Builder)


def _add(addresses: np.ndarray, values: np.ndarray, live: np.ndarray) -> np.ndarray:
    """An atomic sum, a lane at a time since lanes may share an address. Returns what each saw."""
    old, on = np.zeros(values.shape, values.dtype), np.ones(1, bool)
    for lane in map(tuple, np.argwhere(live)):
        address = np.array([addresses[lane]])
        seen = _load(address, on, np.zeros(1, values.dtype))
        native.store(address, _bits(seen + values[lane]), on)
        old[lane] = seen[0]
    return old


BUILDER: Builder = interpreter.interpreter_builder
"""The interpreter's one builder, to which all its functions are bound."""


def install() -> None:
    arithmetic.install()
    BUILDER.__class__ = Builder
    # Overflow checks are assertions that only a debug build keeps, and they triple integer work.
    BUILDER.options = dataclasses.replace(BUILDER.options, sanitize_overflow=False)
