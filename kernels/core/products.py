"""Matrix products summed in float32, from bfloat16 factors where the CPU multiplies those.

A product of two bfloat16 numbers is exact in float32, so only the order of the sums differs.
No input is rounded to take this route: float16 has more digits, and is widened.
"""

import os
import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp

from .bits import Operand, from_bits, widen

MANY_ROWS = 8
"""With fewer, repacking a bfloat16 weight takes longer than widening it."""


def _detect() -> bool:
    if chosen := os.environ.get("SIM_NPU_BFLOAT16_PRODUCTS"):
        return chosen != "0"
    try:
        return bool(re.search(r"\b(avx512|amx)_bf16\b", Path("/proc/cpuinfo").read_text()))
    except OSError:
        return False


_native = _detect()


def has_bfloat16() -> bool:
    return _native


def in_bfloat16(*operands: Operand | None) -> bool:
    """Whether products of these are taken as they are."""
    return _native and all(x is None or x.dtype == jnp.bfloat16 for x in operands)


def factor(x: Operand, half: bool) -> jax.Array:
    return from_bits(x) if half else widen(x)


def matmul(a: jax.Array, b: jax.Array, *, transposed: bool = False) -> jax.Array:
    """`a @ b`, or `a @ b.T`, as float32. Factors keep all their digits, on accelerators too.

    Int8 factors are summed in int32.
    """
    sums = jnp.int32 if a.dtype == b.dtype == jnp.int8 else jnp.float32
    multiply = partial(jnp.einsum, "mk,nk->mn") if transposed else jnp.matmul
    return multiply(a, b, precision="highest", preferred_element_type=sums).astype(jnp.float32)
