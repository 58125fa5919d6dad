"""Corrections to the interpreter's arithmetic.

It holds bfloat16 and float8 values as unsigned integers, and computes on those. Here they are
`ml_dtypes` arrays, whose operations work in float32 and round to nearest even.
"""

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_NARROW = {
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp8e4nv": np.dtype(ml_dtypes.float8_e4m3fn),
    "fp8e5": np.dtype(ml_dtypes.float8_e5m2),
    "fp8e4b8": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "fp8e5b16": np.dtype(ml_dtypes.float8_e5m2fnuz),
}
_DTYPES = _NARROW | {
    name: interpreter._get_np_dtype(tl.dtype(name))
    for name in (*tl.dtype.SINT_TYPES, *tl.dtype.UINT_TYPES, "fp16", "fp32", "fp64")
}
_BELOW_FLOAT32 = {*_NARROW.values(), np.dtype(np.float16)}
_ADDRESS = np.dtype(np.uint64)


def numpy_dtype(dtype: Any) -> np.dtype:
    scalar = dtype.scalar
    return _ADDRESS if isinstance(scalar, tl.pointer_type) else _DTYPES[scalar.name]


def widened(data: np.ndarray) -> np.ndarray:
    return data.astype(np.float32) if data.dtype in _BELOW_FLOAT32 else data


def handle(data: Any, dtype: Any) -> TensorHandle:
    """`data`, rounded to a Triton dtype."""
    return TensorHandle(np.asarray(data).astype(numpy_dtype(dtype), copy=False), dtype.scalar)


def tensor(data: Any, dtype: Any, shape: tuple[int, ...] = ()) -> tl.tensor:
    """A kernel's value. The interpreter holds a scalar as an array of one element."""
    kind = tl.block_type(dtype, list(shape)) if shape else dtype
    return tl.tensor(handle(np.asarray(data).reshape(shape or 1), dtype), kind)


def shape_of(value: tl.tensor) -> tuple[int, ...]:
    return tuple(int(size) for size in value.shape)


class Arithmetic(interpreter.InterpreterBuilder):
    def get_bf16(self, value: float) -> TensorHandle:
        return handle([value], tl.bfloat16)

    def cast_impl(self, source: TensorHandle, dtype: Any) -> TensorHandle:
        return handle(widened(source.data), dtype)

    def create_fp_to_fp(self, source: TensorHandle, dtype: Any, rounding: Any) -> TensorHandle:
        exact = widened(source.data)
        if dtype.scalar.is_fp8():  # These conversions saturate.
            largest = float(ml_dtypes.finfo(numpy_dtype(dtype)).max)
            exact = np.clip(exact, -largest, largest)
        result = handle(exact, dtype)
        if rounding == ir.ROUNDING_MODE.RTZ:
            bits = result.data.view(f"u{result.data.itemsize}")
            away = np.abs(widened(result.data)) > np.abs(exact)
            result.data = (bits - away).view(result.data.dtype)
        return result

    def binary_op(self, lhs: TensorHandle, rhs: TensorHandle, op: Any) -> TensorHandle:
        held = lhs.data.dtype
        if held.kind == "b":
            return super().binary_op(lhs, rhs, op)
        result = op(lhs.data, rhs.data)
        if result.dtype.kind == "b":  # The interpreter gives a comparison its operands' type.
            return TensorHandle(result, tl.int1)
        return TensorHandle(result.astype(held, copy=False), lhs.dtype.scalar)

    def create_erf(self, value: TensorHandle) -> TensorHandle:
        return handle(interpreter.np_erf_fp64(value.data.astype(np.float64)), value.dtype)

    def create_rsqrt(self, value: TensorHandle) -> TensorHandle:
        return handle(1 / np.sqrt(widened(value.data)), value.dtype)

    def create_dot(self, a: TensorHandle, b: TensorHandle, total: Any, *_: Any) -> TensorHandle:
        start = widened(total.data)
        product = a.data.astype(start.dtype) @ b.data.astype(start.dtype)
        return handle(product + start, total.dtype)


def _in_float32(method: Callable[..., Any]) -> Callable[..., Any]:
    """A reduction or scan that rounds once, at the end. Its result takes the tensor's own type."""

    @functools.wraps(method)
    def reduce(self: Any, value: tl.tensor, *args: Any, **kwargs: Any) -> Any:
        if value.handle.data.dtype in _BELOW_FLOAT32:
            value = tl.tensor(TensorHandle(widened(value.handle.data), tl.float32), value.type)
        return method(self, value, *args, **kwargs)

    return reduce


def _extreme(self: Any, value: tl.tensor, val_reduce_op: Any, idx_reduce_op: Any = None) -> Any:
    """NaN loses, as it does in the interpreter, but a row of nothing else is no exception."""
    data, along = value.handle.data, {"axis": self.axis, "keepdims": self.keep_dims}
    best = (np.fmax if val_reduce_op in (np.nanmax, np.max) else np.fmin).reduce
    values = self.to_tensor(best(data, **along), value.dtype)
    if idx_reduce_op is None:
        return values
    index = np.argmax(data == best(data, axis=self.axis, keepdims=True), **along)
    return values, self.to_tensor(index, tl.int32)


def install() -> None:
    interpreter._get_np_dtype = numpy_dtype
    reductions, scans = interpreter.ReduceOps, interpreter.ScanOps
    reductions.min_max, reductions.sum = _in_float32(_extreme), _in_float32(reductions.sum)
    scans.cumsum, scans.cumprod = _in_float32(scans.cumsum), _in_float32(scans.cumprod)
    interpreter._mxfp_value_handle_to_float32 = lambda value: value.data.astype(np.float32)
