"""Matrix products summed in float32, from half-precision factors where the machine takes those.

A product of two such numbers is exact in float32, so only the order of the sums differs. No input
is rounded to take this route: an accelerator takes both types, and a CPU at most bfloat16.
"""

import os
import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp

from .bits import Operand, from_bits, widen
from .programs import for_card

MANY_ROWS = 8
"""With fewer, a CPU takes longer to repack a bfloat16 weight than to widen it."""

CARD_BLOCK = 1 << 23
"""The values of a weight that an accelerator takes in one step: 32 MiB, if widened."""


def _detect() -> bool:
    if chosen := os.environ.get("SIM_NPU_BFLOAT16_PRODUCTS"):
        return chosen != "0"
    try:
        return bool(re.search(r"\b(avx512|amx)_bf16\b", Path("/proc/cpuinfo").read_text()))
    except OSError:
        return False


_native = _detect()


def has_bfloat16() -> bool:
    """Whether the host's CPU multiplies bfloat16. It says nothing of an accelerator."""
    return _native


def in_half(*operands: Operand | None) -> bool:
    """Whether products of these are taken as they are. Ask under `by_platform`."""
    kinds = [jnp.bfloat16, jnp.float16] if for_card() else [jnp.bfloat16] * _native
    return any(all(x is None or x.dtype == kind for x in operands) for kind in kinds)


def factor(x: Operand, half: bool) -> jax.Array:
    return from_bits(x) if half else widen(x)


def precision_for(a: Operand, b: Operand) -> str | None:
    """Half-precision factors lose nothing by default, which leaves XLA its fastest products."""
    return None if for_card() and in_half(a, b) else "highest"


def matmul(a: jax.Array, b: jax.Array, *, transposed: bool = False) -> jax.Array:
    """`a @ b`, or `a @ b.T`, as float32. Factors keep all their digits, on accelerators too.

    Int8 factors are summed in int32.
    """
    sums = jnp.int32 if a.dtype == b.dtype == jnp.int8 else jnp.float32
    multiply = partial(jnp.einsum, "mk,nk->mn") if transposed else jnp.matmul
    product = multiply(a, b, precision=precision_for(a, b), preferred_element_type=sums)
    return product.astype(jnp.float32)
