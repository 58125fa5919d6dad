"""How far a device's output may lie from ours, when each sums and rounds in its own way."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from sim_npu.ops.define.protocol import Tolerance
from sim_npu.tensor import DType
from sim_npu.testing.comparison import Comparison, errors
from sim_npu.testing.replay import OutputCheck

_CHUNK = 1 << 20
_MANY = 16
"""Fewer elements than this have no typical size, and no typical error."""
_MASKED = -9000.0
"""Values below this stand for minus infinity, and say nothing of the others' size."""
_ACCUMULATED = 2.0**-20
"""What a sum in float32 may lose, as a share of the sum of its terms' sizes."""
_HF32 = 2.0**-10
"""By default the device rounds the float32 operands of a convolution to this."""

_MOVES = re.compile(
    r"embedding|(con)?cat(enate)?|\w*stack|\w*split\w*|\w*chunk|unbind|clone|(un)?squeeze|(un)?flatten"
    r"|reshape\w*|view\w*|expand\w*|repeat\w*|tile|t|transpose|permute|swap\w+|move\w+|narrow\w*"
    r"|select|index_select|gather|take\w*|masked_(select|scatter)|flip\w*|roll|tri[lu]|getitem"
    r"|relu|abs|neg|floor|ceil|trunc|sign|a?max|a?min|topk|m?sort|kthvalue|max_pool\w+"
)
_ROUNDED_ONCE = re.compile(
    r"[ri]?(add|sub|mul|(true)?div)|r?sqrt|reciprocal|square|to|type_as|float|half|bfloat16"
    r"|round|where|masked_fill|fill|full\w*|pad|clamp\w*"
)
_SUMS = re.compile(
    r"(nan|cum)?sum|(nan)?mean|v?dot|vecdot|inner|trace|\w*m[mv]|matmul|linear|einsum|tensordot"
    r"|conv\w+|\w*avg_pool\w+"
)
_RUNNING_SUMS = re.compile(r"(index|scatter)_add|index_put|embedding_bag")
"""These may round to the output's type after each term."""
_NEAR_ZERO = re.compile(r"\w*log\w*|\w*entropy|kl_div|sin|cos|tanh|erf|expm1|cosine_similarity")
"""Their error follows the size of their input, or 1, however small the result."""


@dataclass(frozen=True)
class Allowance:
    """An element may be off by `noise`, and by `band` times its size. Most must be closer."""

    band: float = 0.0
    floor: float | None = 0.0
    """The least that a size counts as. `None` is the typical size in the element's row."""
    noise: float | np.ndarray = 0.0
    is_absolute: bool = False
    overall: float = 0.0
    """The bound on the root mean square of the errors, over that of the values."""


def _is_float(dtype: np.dtype) -> bool:
    return dtype.kind not in "biu"


def _rounding(dtype: np.dtype) -> float:
    if dtype.name in ("bfloat16", "float16", "float32", "complex64"):
        return Tolerance.of_rounding(DType.of(ml_dtypes.finfo(dtype).dtype)).band
    return max(float(ml_dtypes.finfo(dtype).eps), 2.0**-40)


def _ordinary(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values > _MASKED)


def _typical(values: np.ndarray) -> float:
    """The mean size, which a few large channels move less than they would a root mean square."""
    flat, total, count = _real(values).reshape(-1), 0.0, 0
    for start in range(0, flat.size, _CHUNK):
        piece = flat[start : start + _CHUNK].astype(float)
        sizes = np.abs(piece[_ordinary(piece)])
        total, count = total + sizes.sum(), count + sizes.size
    return total / max(count, 1)


def allowance(
    operator: str, dtype: np.dtype, operands: Sequence[Any], own: Tolerance | None
) -> Allowance:
    """`operands` are arrays and numbers. `own` is the operator's tolerance, if it has one."""
    name = operator.strip("_")
    if own and own.band and (own.measure == "absolute" or not _is_float(dtype)):
        band = max(own.band, 1) if dtype.kind in "iu" else own.band
        return Allowance(band, is_absolute=True, overall=band / 2)
    if not _is_float(dtype) or _MOVES.fullmatch(name):
        return Allowance()
    once, limits = _rounding(dtype), ml_dtypes.finfo(dtype)
    # A device may flush what is too small for float32's exponent.
    noise = max(2 * float(limits.smallest_subnormal), float(np.finfo(np.float32).tiny))
    if _ROUNDED_ONCE.fullmatch(name):
        # A number may be rounded to the tensor's type first, which shows where a sum cancels.
        numbers = [abs(float(x)) for x in operands if isinstance(x, int | float) and x > _MASKED]
        numbers += [_typical(x) for x in operands if isinstance(x, np.ndarray) and not x.ndim]
        is_sum, is_scaled = name.endswith(("add", "sub")), len(operands) > 2
        floor = None if is_sum and is_scaled else max(numbers, default=0.0) if is_sum else 0.0
        return Allowance(2 * once, floor, noise, overall=once)
    if name.startswith("conv") and limits.bits == 32:
        once = _HF32
    if "attention" in name and limits.bits == 16:
        once = Tolerance.of_attention(DType.of(dtype)).band / 2
    if own:  # An error that is bounded only on the whole comes by rows, each several times as far.
        once = max(once, own.band * 2 if own.measure == "rms" else own.band / 2)
    if _NEAR_ZERO.fullmatch(name) and limits.bits <= 32:
        first = next((x for x in operands if isinstance(x, np.ndarray)), np.ones(1))
        noise += _ACCUMULATED * max(1, _typical(first) * bool(re.search("soft|sum|entropy", name)))
    return Allowance(2 * once * (1 + bool(own and own.measure == "rms")), None, noise, overall=once)


def may_cancel(operator: str) -> bool:
    return any(each.fullmatch(operator.strip("_")) for each in (_SUMS, _RUNNING_SUMS))


def with_terms(allowed: Allowance, operator: str, terms: np.ndarray) -> Allowance:
    """For a sum that may cancel. `terms` is the same call's result on its operands' sizes."""
    if not _is_float(terms.dtype) or terms.dtype.kind == "c":
        return allowed
    is_running = _RUNNING_SUMS.fullmatch(operator.strip("_"))
    share = _rounding(terms.dtype) if is_running else min(_ACCUMULATED, _rounding(terms.dtype))
    sizes = np.nan_to_num(np.abs(terms.astype(np.float32)), posinf=0)
    return replace(allowed, noise=allowed.noise + share * sizes)


def _real(values: np.ndarray) -> np.ndarray:
    return np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values


def _scale(values: np.ndarray, allowed: Allowance, typical: float) -> np.ndarray | float:
    if allowed.is_absolute or not allowed.band:
        return 1.0
    sizes, floor = np.nan_to_num(np.abs(values), posinf=0), allowed.floor
    if floor is not None:
        return np.maximum(sizes, floor)
    if values.shape[1] < _MANY:
        return np.maximum(sizes, typical)
    ordinary = _ordinary(values)
    counts = np.maximum(ordinary.sum(1, keepdims=True), 1)
    by_row = sizes.sum(1, where=ordinary, keepdims=True) / counts
    return np.maximum(sizes, np.maximum(by_row, typical / 8))


@np.errstate(all="ignore")
def check(
    name: str,
    dumped: np.ndarray,
    ours: np.ndarray,
    allowed: Allowance,
    unwritten: np.ndarray | None = None,
) -> OutputCheck:
    """Compares arrays of one shape that have elements, a few rows at a time."""
    if unwritten is not None:
        dumped, ours = (np.where(unwritten, np.zeros((), x.dtype), x) for x in (dumped, ours))
    dumped, ours = _real(dumped), _real(ours)
    shape, width = ours.shape, (1, *ours.shape)[-1]
    left, right = dumped.reshape(-1, width), ours.reshape(-1, width)
    noise = np.broadcast_to(allowed.noise, shape).reshape(-1, width)
    typical = _typical(ours) if allowed.floor is None else 0.0
    relative = np.empty(right.shape, np.float32)
    squares = sizes = 0.0
    for start in range(0, len(right), step := max(_CHUNK // width, 1)):
        rows = slice(start, start + step)
        values = right[rows].astype(float)
        error = errors(left[rows], right[rows], equal_nan=True, relative=False)
        error = np.maximum(error - noise[rows], 0)
        scale = np.broadcast_to(_scale(values, allowed, typical), error.shape)
        relative[rows] = np.where(error > 0, np.maximum(error / scale, 1e-37), 0)
        ordinary = _ordinary(values)
        squares += np.square(error).sum(where=ordinary)
        least = 1 if allowed.is_absolute else np.maximum(np.abs(values), allowed.floor or 0)
        sizes += (np.square(least) * ordinary).sum(where=ordinary)
    at = int(relative.argmax())
    worst, band = float(relative.flat[at]), allowed.band
    overall = math.sqrt(squares / sizes) if sizes and ours.size >= _MANY else 0.0
    if worst <= band and overall > allowed.overall:
        worst, band = overall, allowed.overall
    index = tuple(map(int, np.unravel_index(at, shape)))
    pair = float(left.flat[at]), float(right.flat[at])
    result = Comparison(name, worst, band, index, *pair, int((relative > band).sum()), ours.size)
    heat = relative.reshape(*(*shape, 1, 1)[:2], -1).max(-1)
    axes = tuple(f"axis {axis}" for axis in range(max(len(shape), 1)))
    return OutputCheck(result, axes, 0 if unwritten is None else int(unwritten.sum()), heat)
