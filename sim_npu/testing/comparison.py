"""Comparison with the device's tolerances, which says where the worst error is."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sim_npu.ops import Operator
from sim_npu.ops.define.protocol import Tolerance
from sim_npu.tensor import DType, Tensor, TensorDesc
from sim_npu.testing.inputs import Inputs, by_slot, signature_of, to_numpy

_BANDS = {DType.FLOAT16: 2**-7, DType.BF16: 2**-6, DType.FLOAT: 2**-14, DType.DOUBLE: 2**-14}
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Comparison:
    """How far an output is from its reference. `error` is measured as `tolerance` is."""

    name: str
    error: float
    tolerance: float
    index: tuple[int, ...]
    """Where the worst element is; for attention outputs, (token, head, channel)."""
    got: float
    expected: float
    wrong: int
    size: int

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return (
            f"{self.name}: error {self.error:.3g} against a tolerance of {self.tolerance:.3g}, "
            f"which {self.wrong} of {self.size} elements exceed. The worst is at index "
            f"{self.index}: got {self.got:.6g}, expected {self.expected:.6g}."
        )


def errors(
    got: np.ndarray, expected: np.ndarray, *, equal_nan: bool = False, relative: bool = True
) -> np.ndarray:
    """`|got - expected|`, over `max(1, |expected|)` if relative. A NaN's error is infinite."""
    left, right = got.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        error = np.abs(left - right)
        same = (left == right) | (equal_nan & np.isnan(left) & np.isnan(right))
        if got.dtype.kind in "iu" and expected.dtype.kind in "iu":  # float64 blurs large int64.
            error, same = np.maximum(error, 1), got == expected
        if relative:
            error = error / np.maximum(1, np.abs(right))
    return np.where(same, 0, np.where(np.isnan(error), np.inf, error))


def _finite(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "biu":
        return values
    return np.nan_to_num(values.astype(np.float64), nan=0, posinf=0, neginf=0)


def _pieces(
    got: np.ndarray, expected: np.ndarray, tolerance: Tolerance, equal_nan: bool
) -> Iterator[tuple[int, np.ndarray]]:
    """Flat errors and their offsets, in pieces, since an output may be a whole cache."""
    for start in range(0, got.size, _CHUNK):
        pair = got[start : start + _CHUNK], expected[start : start + _CHUNK]
        left, right = map(_finite, pair) if tolerance.nonfinite_as_zero else pair
        yield start, errors(left, right, equal_nan=equal_nan, relative=tolerance.measure == "band")


def _rms(values: np.ndarray) -> float:
    pieces = (values[start : start + _CHUNK] for start in range(0, values.size, _CHUNK))
    return math.sqrt(sum(np.square(_finite(p), dtype=float).sum() for p in pieces) / values.size)


def compare(
    got: Any,
    expected: Any,
    *,
    tolerance: float | Tolerance | None = None,
    name: str = "output",
    equal_nan: bool = False,
) -> Comparison:
    """Measures `got` against `expected`; see `assert_close`. Shapes must be equal."""
    got, expected = to_numpy(got), to_numpy(expected)
    if got.shape != expected.shape:
        shapes = f"expected shape {list(expected.shape)}, got {list(got.shape)}"
        raise AssertionError(f"{name}: {shapes}.")
    if tolerance is None:
        tolerance = _BANDS.get(DType.of(got.dtype), 0.0)
    if not isinstance(tolerance, Tolerance):
        tolerance = Tolerance(tolerance)
    if not got.size:
        return Comparison(name, 0.0, tolerance.band, (), 0.0, 0.0, 0, 0)
    left, right = got.reshape(-1), expected.reshape(-1)
    by_rms = tolerance.measure == "rms"
    unit = _rms(right) if by_rms else 1.0
    worst, where, wrong, squares = -1.0, 0, 0, 0.0
    for start, error in _pieces(left, right, tolerance, equal_nan):
        wrong += int((error > tolerance.band * unit).sum())
        squares += float(np.square(error).sum()) if by_rms else 0
        if error.max() > worst:
            worst, where = float(error.max()), start + int(error.argmax())
    if by_rms and squares:
        worst = math.sqrt(squares / got.size) / unit if unit else math.inf
    index = tuple(map(int, np.unravel_index(where, got.shape)))
    values = float(left[where]), float(right[where])
    return Comparison(name, worst, tolerance.band, index, *values, wrong, got.size)


def assert_close(
    got: Any, expected: Any, *, tolerance: float | None = None, equal_nan: bool = False
) -> None:
    """Asserts `|got - expected| <= tolerance * max(1, |expected|)` for every element.

    Each side is a tensor, ours or torch's, an array, or a tuple of them. The tolerance defaults to
    the device's for attention, by the dtype of `got`: 2^-7 for float16, 2^-6 for bfloat16, 2^-14
    for float32 and exact for integers. Shapes must be equal, and NaN equals nothing unless
    `equal_nan`.
    """
    __tracebackhide__ = True
    left, right = (side if isinstance(side, tuple) else (side,) for side in (got, expected))
    if len(left) != len(right):
        raise AssertionError(f"Expected {len(right)} outputs, got {len(left)}.")
    for index, pair in enumerate(zip(left, right, strict=True)):
        result = compare(*pair, tolerance=tolerance, name=f"output {index}", equal_nan=equal_nan)
        if not result.passed:
            raise AssertionError(str(result))


def compare_outputs(
    params: Operator, inputs: Inputs, outputs: Any, expected: Any
) -> list[Comparison]:
    """Measures each output of a launch by the operator's own tolerance.

    NaN may stand where the reference has NaN too, as in the unused rows of a cache.
    """
    signature = signature_of(params)
    descs = {
        name: value.desc if isinstance(value, Tensor) else TensorDesc(value.dtype, value.shape)
        for name, value in by_slot(signature, inputs).items()
    }
    return [
        compare(
            got, want, tolerance=params.tolerance(descs, slot.name), name=slot.name, equal_nan=True
        )
        for slot, got, want in zip(signature.outputs, outputs, expected, strict=True)
    ]
