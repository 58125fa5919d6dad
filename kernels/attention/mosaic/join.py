"""The second kernel: it joins the pieces of the sequences that a cut went through."""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...core.softmax import LOWEST
from .block import TINY
from .plan import ROWS, SEQUENCE, Plan


def join(
    plan: Plan, rows: int, at_once: int, out: Any, pieces: Any, lses: Any, starts: Any, lse: Any
) -> None:
    """A block finishes `rows` rows of a sequence, `at_once` pieces at a time."""
    plan.hardware.follow_earlier_kernel()
    b, share, width = lax.axis_index(SEQUENCE), plan.share(starts), out.shape[-1]
    own = [lax.axis_index(ROWS) * rows + row for row in range(rows)]
    first, last = lax.div(starts[b], share), lax.div(starts[b + 1] - 1, share)
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=width // 128)

    def lse_of(part: jax.Array, row: jax.Array) -> jax.Array:
        return lses[b + part, lax.div(row, plan.rows), lax.rem(row, plan.rows)]

    def add(parts: list[jax.Array], row: jax.Array, peak: Any, total: Any, sums: Any) -> Any:
        logs, found = [], []
        for wanted in parts:
            part = jnp.minimum(wanted, last)  # So that no load waits for a branch.
            logs.append(jnp.where(wanted <= last, lse_of(part, row), -jnp.inf))
            found.append(
                plan.hardware.load(pieces.at[plan.piece(part, part == first), row], layout)
            )
        new_peak = reduce(jnp.maximum, logs, peak)
        decay = jnp.exp(peak - new_peak)
        total, sums = decay * total, decay * sums
        for log, piece in zip(logs, found, strict=True):
            weight = jnp.exp(log - new_peak)
            total, sums = total + weight, sums + weight * piece.astype(jnp.float32)
        return new_peak, total, sums

    def step(index: jax.Array, states: Any) -> Any:
        parts = [first + index * at_once + i for i in range(at_once)]
        return [add(parts, row, *state) for row, state in zip(own, states, strict=True)]

    @pl.when(first == last)
    def _() -> None:
        for row, value in [(row, lse_of(first, row)) for row in own]:
            lse[b, row] = value

    @pl.when(first < last)
    def _() -> None:
        empty = jnp.float32(LOWEST), jnp.float32(0), plan.hardware.full((width,), 0, layout)
        states = lax.fori_loop(0, lax.div(last - first, at_once) + 1, step, [empty] * rows)
        for row, (peak, total, sums) in zip(own, states, strict=True):
            out[b, row] = (sums * (1 / jnp.maximum(total, TINY))).astype(out.dtype)
            lse[b, row] = peak + jnp.log(total)
