"""What the toolkit's operators share: the frame of a signature, tolerances and sample pieces."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sim_npu.gate import Rule, Signature, Slot, aclnn
from sim_npu.ops.define.protocol import Operator, Tolerance
from sim_npu.ops.define.samples import rotations as rotations
from sim_npu.tensor import DType

ROPE, LATENT = 64, 512
HALVES = (DType.FLOAT16, DType.BF16)
FLOATS = (*HALVES, DType.FLOAT)

TOLERANCES: Mapping[DType, Tolerance] = {
    DType.FLOAT: Tolerance(2**-16),
    DType.FLOAT16: Tolerance(2**-10),
    DType.BF16: Tolerance(2**-7),
    DType.INT8: Tolerance(1, "absolute"),
}
"""For a result that is rounded once, by its dtype."""


def slot(name: str, shape: str, **options: Any) -> Slot:
    """A slot whose dtype is left to the rules, since a table would refuse with ATB's status."""
    return Slot(name, shape, None, **options)


def signature(
    operator: Operator,
    prefix: str,
    inputs: Sequence[Slot],
    outputs: Sequence[Slot],
    rules: Iterable[Rule],
) -> Signature:
    """Adds the rules that all have: row-major inputs, and outputs as inferred."""
    formats = aclnn.row_major(f"{prefix}.format", [each.name for each in inputs])
    rules = (formats, *rules, aclnn.as_inferred(f"{prefix}.outputs", operator.infer))
    return Signature(operator.name, tuple(inputs), tuple(outputs), rules, table=({},))


def check_sizes(unit: int = 1, **sizes: int) -> None:
    """Refuses an empty or huge sample. It has `unit` times the product of `sizes` values."""
    if min(sizes.values()) < 1 or unit * math.prod(sizes.values()) > aclnn.MAX_SAMPLE_VALUES:
        got = ", ".join(f"{name}={size}" for name, size in sizes.items())
        raise ValueError(
            f"Sizes must be positive, and make at most {aclnn.MAX_SAMPLE_VALUES} values, got {got}."
        )


def gains(rng: np.random.Generator, shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    return rng.uniform(0.5, 1.5, shape).astype(dtype)
