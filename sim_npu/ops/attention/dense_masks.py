"""The way the device's prefill kernels read a mask."""

from collections.abc import Iterator

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.ops.attention.dense import DenseBias
from sim_npu.tensor import DType

_BF16_FACTOR = -3e38

MASK_CONVENTION = Check(
    "attention.mask-convention",
    "warning",
    "A prefill mask follows the convention of the other half type.",
    "A float16 mask is added, so it hides with -10000; a bf16 one is multiplied by -3e38, so it "
    "hides with 1.",
)


def mask_bias(mask: np.ndarray, row: np.ndarray, first_key: np.ndarray) -> DenseBias:
    """Each query adds its `row` of the mask to the keys from its `first_key` on."""
    factor = _BF16_FACTOR if DType.of(mask.dtype) is DType.BF16 else 1.0
    return DenseBias(mask, row, first_key, factor)


def check_convention(call: Call, slot: str) -> Iterator[Hazard]:
    """Finds a float16 mask of zeros and ones, or a bf16 mask that overflows when multiplied."""
    mask = call.array(slot)
    mask = mask.reshape(-1, mask.shape[-1])
    bits, one = mask.view(np.uint16), np.ones((), mask.dtype).view(np.uint16)
    largest = bits.max()  # As bits, negative values come last, in order of magnitude.
    if call[slot].dtype is DType.BF16:
        wrong = largest.view(mask.dtype) < -1
    else:
        wrong = largest == one and all(((row == 0) | (row == one)).all() for row in bits)
    if wrong:
        row, column = divmod(int(bits.argmax()), mask.shape[1])
        problem = f"this {call[slot].dtype} mask has {float(mask[row, column]):g} at position"
        yield MASK_CONVENTION.found(call, f"{call.label(slot)}: {problem} [{row}, {column}]")
