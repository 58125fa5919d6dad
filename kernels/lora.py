"""The two products of a low-rank adapter (LoRA), for rows that share one adapter."""

from jax.typing import ArrayLike

from .core.bits import Bits, Operand, narrow, widen
from .core.products import matmul
from .core.programs import jit


@jit
def shrink(x: Operand, matrix: Operand, scale: ArrayLike) -> tuple[Bits]:
    """`scale` times the product of `x` [M, K] and `matrix` [R, K], as float32 [M, R]."""
    return (narrow(matmul(widen(x), widen(matrix), transposed=True) * scale, "float32"),)


@jit
def expand(x: Operand, y: Operand, matrix: Operand) -> tuple[Bits]:
    """`y` [M, N] plus the product of `x` [M, R] and `matrix` [N, R], rounded once to y's dtype."""
    return (narrow(widen(y) + matmul(widen(x), widen(matrix), transposed=True), y.dtype),)
