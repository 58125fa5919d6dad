"""Weights of four bits, which PyTorch and the device's calls hold as eight to an int32."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Signature, Sizes
from sim_npu.gate.signature import Problem
from sim_npu.kernels import int4 as kernels
from sim_npu.ops.define import Require, Rowwise, Shapes, T, Work, register
from sim_npu.ops.define.poison import more
from sim_npu.ops.define.unmodelled import only
from sim_npu.reference import int4 as reference
from sim_npu.tensor import DType

LOWEST, HIGHEST = -8, 7
ANY_WORD = (-(2**31), 2**31 - 1)
"""The range of a packed sample."""
PACKED_DOC = "Whether the weight is int4, with eight values of its last axis in each int32."
WHOLE_WORDS = Require(
    "whole-words", "not (int4 and transpose_weight) or k % 8 == 0", "Pad k to whole words."
)

TRUNCATED = Check(
    "quant.int4-range",
    "warning",
    "A value that is packed as int4 lies outside -8 to 7, so only its low four bits are kept.",
    "Clamp the values, or subtract 8 from those of an unsigned checkpoint.",
)


def matrix_axes(*, int4: bool, transposed: bool) -> str:
    """The pattern of a weight as it is stored. `unpacked_axes` gives what it cannot bind."""
    return ("n k" if transposed else "k n") + "/8" * int4


def unpacked_axes(weight: tuple[int, ...], *, transposed: bool = False) -> Sizes:
    return {} if transposed else {"n": kernels.PER_WORD * math.prod(weight[-1:])}


def without_int4(signature: Signature, prefix: str, *slots: str) -> Signature:
    """The device takes int4 in these slots and we do not, so no rule may refuse it first."""

    def packed(call: Call) -> Problem:
        return next((f"int32 in {x}" for x in slots if call[x].dtype is DType.INT32), None)

    rule = only(f"{prefix}.modelled-int4", f"without int4 in {' or '.join(slots)}", packed)
    return replace(signature, rules=(rule, *signature.rules))


@dataclass(frozen=True)
class _Nibbles:
    checks = (TRUNCATED,)

    def bounds(self, sizes: Sizes, shapes: Shapes) -> Sequence[float]:
        return LOWEST, HIGHEST

    def sanitize(self, call: Call, slot: str, sizes: Sizes) -> Iterator[Hazard]:
        values = call.nearest(slot)
        if values.min() < LOWEST or values.max() > HIGHEST:
            values = np.asarray(values).ravel()
            stray = np.flatnonzero((values < LOWEST) | (values > HIGHEST))
            problem = f"position {stray[0]} is {values[stray[0]]}, outside {LOWEST} to {HIGHEST}"
            problem += more(stray.size, "position")
            yield TRUNCATED.found(call, f"{call.label(slot)}: {problem}")


@register
class ConvertWeightToInt4Pack(Rowwise):
    """Packs each eight values of a row into an int32, with the first in the lowest four bits."""

    prefix, rows = "int4-pack", "rows"
    inputs = {
        "weight": T(
            "rows 8*words",
            "int32",
            values=_Nibbles(),
            fix="Merge the leading axes, and pad the width to a multiple of 8.",
        )
    }
    outputs = {"y": T("rows words")}
    kernel, oracle = kernels.pack, reference.pack
    sizes = {"rows": 5, "words": 6}
    work = Work(vector="16 * rows * words")
