"""Casts, and the arithmetic functions of `tl`."""

from collections.abc import Callable
from typing import Any

import triton.language as tl

from sim_npu.torch_backend.triton.dialect.semantic import Semantic, plain, require_alike


def _saturated(s: Semantic, x: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    """`x` as integers that `dtype` can hold."""
    if x.dtype.is_floating():
        x = s.cast(x, tl.int32 if dtype.int_bitwidth < 32 or dtype == tl.int32 else tl.int64)
    if (low := dtype.get_int_min_value()) > x.dtype.get_int_min_value():
        x = s.maximum(x, s.scalar_constant(low, x.dtype), tl.PropagateNan.NONE)
    if (high := dtype.get_int_max_value()) < x.dtype.get_int_max_value():
        x = s.minimum(x, s.scalar_constant(high, x.dtype), tl.PropagateNan.NONE)
    return x


def cast(
    s: Semantic,
    input: Any,
    dtype: tl.dtype,
    fp_downcast_rounding: str | None = None,
    bitcast: bool = False,
    overflow_mode: str | None = None,
) -> tl.tensor:
    """An integer that overflows keeps its low bits, unless `overflow_mode` is "saturate"."""
    if overflow_mode not in (None, "trunc", "saturate"):
        raise ValueError(f'overflow_mode must be "trunc" or "saturate", got {overflow_mode!r}.')
    x = s.to_tensor(input)
    if bitcast:
        return s.bitcast(x, dtype)
    if overflow_mode == "saturate" and dtype.scalar.is_int() and not dtype.scalar.is_bool():
        x = _saturated(s, x, dtype.scalar)
    return s.cast(x, dtype, fp_downcast_rounding)


def floating(s: Semantic, x: Any) -> tl.tensor:
    x = s.to_tensor(x)
    if not x.dtype.is_standard_floating():
        raise ValueError(f"Expected dtype {tl.dtype.STANDARD_FP_TYPES} but got {x.dtype}")
    return x


def unary(operation: str) -> Callable[..., tl.tensor]:
    """Upstream has these only for float32 and float64."""

    def call(s: Semantic, x: Any) -> tl.tensor:
        x = floating(s, x)
        return tl.tensor(getattr(s.builder, f"create_{operation}")(x.handle), x.type)

    return call


def sigmoid(s: Semantic, x: Any) -> tl.tensor:
    """Of 16-bit floats it gives float32, as upstream's does, and rounds nothing on the way."""
    x = s.widened(floating(s, x))
    return s.truediv(1.0, s.add(unary("exp")(s, s.minus(x)), 1.0, False))


def ceil(s: Semantic, x: Any) -> tl.tensor:
    x = s.to_tensor(x)
    return x if x.dtype.is_int() else unary("ceil")(s, x)


def cdiv(s: Semantic, x: Any, div: Any) -> Any:
    if isinstance(x, int) and isinstance(div, int):
        return tl.constexpr((x + div - 1) // div)
    if any(s.to_tensor(each).dtype.is_floating() for each in (x, div)):
        return ceil(s, s.truediv(x, div))
    less = div - 1 if isinstance(div, int) else s.sub(div, 1, False)
    return s.floordiv(s.add(x, less, False), div)


def div_rn(s: Semantic, x: Any, y: Any) -> tl.tensor:
    x, y = s.binary_op_type_checking_impl(s.to_tensor(x), s.to_tensor(y))
    return tl.tensor(s.builder.create_precise_divf(floating(s, x).handle, y.handle), x.type)


def fdiv(s: Semantic, x: Any, y: Any, ieee_rounding: bool = False) -> tl.tensor:
    """Unlike `/`, it promotes nothing."""
    x, y = s.broadcast_impl_value(floating(s, x), floating(s, y))
    require_alike(x, y, "tl.fdiv")
    return tl.tensor(s.builder.create_fdiv(x.handle, y.handle), x.type)


def fma(s: Semantic, x: Any, y: Any, z: Any) -> tl.tensor:
    result = tl.fma(*map(s.to_tensor, (x, y, z)), _semantic=s)
    return floating(s, result)


def umulhi(s: Semantic, x: Any, y: Any) -> tl.tensor:
    result = tl.umulhi(x, y, _semantic=s)
    if result.dtype.int_bitwidth != 32:
        raise ValueError(f"Expected dtype int32 but got {result.dtype}")
    return result


def _scaled(s: Semantic, x: tl.tensor, scale: tl.tensor | None, form: str, axis: int) -> tl.tensor:
    """Each run of `x` along the summed axis, times two to the power of its scale."""
    if form in ("e2m1", "e4m3", "e5m2"):
        s.unsupported("tl.dot_scaled", f"An A2 or A3 has no {form}: use bf16 or fp16.")
    if form not in ("bf16", "fp16") or x.dtype != tl.dtype(form):
        raise TypeError(f"tl.dot_scaled takes bf16 or fp16 blocks, got {x.dtype} as {form!r}.")
    if scale is None:
        return x
    shape, (*outer, runs) = plain(x.shape), plain(scale.shape)
    if scale.dtype != tl.int8 or outer != [*shape[:-2], shape[-3 - axis]] or shape[axis] % runs:
        raise TypeError(f"tl.dot_scaled cannot scale {x.type} by {scale.type}. Scales are int8.")
    factors = s.cast(unary("exp2")(s, s.cast(scale, tl.float32)), x.dtype)
    factors = s.expand_dims(factors, len(shape))
    factors = s.broadcast_impl_shape(factors, [*outer, runs, shape[axis] // runs])
    factors = s.reshape(factors, [*outer, shape[axis]], False)
    if axis == -2:
        factors = s.permute(factors, [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
    return s.mul(x, factors, False)


def dot_scaled(
    s: Semantic,
    lhs: tl.tensor,
    lhs_scale: tl.tensor | None,
    lhs_format: str,
    rhs: tl.tensor,
    rhs_scale: tl.tensor | None,
    rhs_format: str,
    acc: tl.tensor | None = None,
    fast_math: bool = False,
    lhs_k_pack: bool = True,
    rhs_k_pack: bool = True,
    out_dtype: tl.dtype = tl.float32,
) -> tl.tensor:
    if out_dtype != tl.float32 or not (lhs_k_pack and rhs_k_pack):
        raise ValueError("tl.dot_scaled gives float32, and packs its operands only along K.")
    lhs, rhs = (
        _scaled(s, lhs, lhs_scale, lhs_format, -1),
        _scaled(s, rhs, rhs_scale, rhs_format, -2),
    )
    return tl.dot(lhs, rhs, acc, _semantic=s)
