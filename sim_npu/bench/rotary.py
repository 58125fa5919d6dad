"""A rotary embedding as a Triton kernel. This module needs Triton, so it is imported late."""

import triton
import triton.language as tl


@triton.jit
def rotate(  # type: ignore[no-untyped-def]
    x, table, positions, tokens, HEADS: tl.constexpr, HALF: tl.constexpr
):
    """Turns each head of `x` in place. A row of `table` holds a position's cosines, then sines."""
    lanes = tl.arange(0, HALF)
    heads = tl.arange(0, HEADS)[:, None] * 2 * HALF + lanes[None, :]
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        row = table + tl.load(positions + token) * 2 * HALF + lanes
        cos, sin = tl.load(row).to(tl.float32), tl.load(row + HALF).to(tl.float32)
        at = x + token * HEADS * 2 * HALF + heads
        first, second = tl.load(at).to(tl.float32), tl.load(at + HALF).to(tl.float32)
        tl.store(at, first * cos - second * sin)
        tl.store(at + HALF, second * cos + first * sin)
