"""The first kernel: a thread block attends one part of the work.

Units pass through three stages of shared memory. A block has three warpgroups:

- The *scorer* keeps the queries in registers, which is what leaves room for a third stage. It
  turns each tile into softmax weights, and writes them over the tile's rotary keys.
- Two *summers* hold half of the output's columns each, and add the weighted latents. They also
  start the copies. They are handed a tile only when the next one's scores are all under way, so
  that their product keeps the tensor cores busy during the scorer's softmax.

Blocks that read the same keys for different rows form pairs, which share each copy.

Registers and shared memory are both full. After any change, read what ptxas says
(MOSAIC_GPU_DUMP_PTXAS=1): "wgmma.mma_async instructions are serialized" is only a remark.
"""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...core.softmax import LOWEST
from .hardware import MATRIX, PER_ROW, TILE
from .plan import PAIR, PART, ROWS, WARPGROUP, Plan

WARPGROUPS = 3
STAGES = 3  # Of latents, at 64 KiB each. Rotary keys have two, of 8 KiB.
# The three warpgroups share 504 registers a thread, and 26 of each one's cannot be operands of a
# wgmma. A summer's operands are its 128 sums; the scorer's are 32 scores and 7 chunks of queries.
_SCORER_REGISTERS, _SUMMER_REGISTERS = 184, 160
TINY = 1e-30
_LOG2_E = math.log2(math.e)


def _across(per_row: jax.Array, width: int) -> jax.Array:
    return lax.broadcast_in_dim(per_row, (TILE, width), [0])


def _tile_at(first: jax.Array) -> Any:
    return pl.ds(pl.multiple_of(first, TILE), TILE)


def _stage(unit: jax.Array) -> jax.Array:
    return lax.rem(unit, STAGES)


@dataclass
class Block:
    """One thread block of the first kernel."""

    plan: Plan
    # In global memory:
    q: Any
    q_rope: Any
    kv: Any
    kv_rope: Any
    table: Any
    lengths: Any
    starts: Any
    scale: Any
    out: Any
    pieces: Any
    lses: Any
    # In shared memory:
    latents: Any  # [stage, half]: queries or keys, and after a sequence's last unit its output.
    ropes: Any  # [unit & 1]: their rotary part, and then the softmax weights.
    spare: Any  # The two chunks of the queries for which there are no registers.
    decays: Any  # [stage]: what the sums so far are multiplied by.
    norms: Any  # [stage]: what the finished sums are multiplied by.
    latents_loaded: Any
    ropes_loaded: Any
    scored: Any
    summed: Any

    def run(self) -> None:
        self.plan.hardware.follow_earlier_kernel()
        self.part, self.index = lax.axis_index(PART), lax.axis_index(ROWS)
        if self.plan.paired:
            self.index = 2 * self.index + lax.axis_index(PAIR)
        self.batch, self.width = self.q.shape[0], self.latents.shape[-1]
        share = self.plan.share(self.starts)
        self.first = self.part * share
        self.stop = jnp.minimum(self.first + share, self.starts[self.batch])

        @pl.when(self.first < self.stop)
        def _() -> None:
            self.sequences = self.owner(self.first), self.owner(self.stop - 1) + 1
            # A part that starts inside a sequence loads the queries as the unit before its first.
            self.begin = jnp.maximum(self.first - 1, self.starts[self.sequences[0]])
            lax.cond(lax.axis_index(WARPGROUP) == 0, self.scorer, self.summer)

    def owner(self, unit: jax.Array) -> jax.Array:
        b = jnp.int32(0)
        for bit in reversed(range((self.batch - 1).bit_length())):
            later = jnp.minimum(b + (1 << bit), self.batch - 1)
            b = jnp.where(self.starts[later] <= unit, later, b)
        return b

    def span(self, b: jax.Array) -> tuple[jax.Array, jax.Array]:
        """This part's units of sequence `b`. The first is the queries."""
        return jnp.maximum(self.starts[b], self.begin), jnp.minimum(self.starts[b + 1], self.stop)

    def chunks(self, unit: jax.Array) -> list[Any]:
        stage, columns = _stage(unit), range(0, self.width, TILE)
        return [self.latents.at[stage, h, :, pl.ds(c, TILE)] for h in (0, 1) for c in columns]

    def scorer(self) -> None:
        self.plan.hardware.registers(_SCORER_REGISTERS, "increase")
        pl.loop(*self.sequences)(partial(self.score_sequence, self.scale[0] * _LOG2_E))

    def score_sequence(self, scale: jax.Array, b: jax.Array) -> None:
        hardware, (head, end) = self.plan.hardware, self.span(b)
        seen = [self.lengths[b, token] for token in range(self.lengths.shape[1])]
        least, most, origin = reduce(jnp.minimum, seen), reduce(jnp.maximum, seen), self.starts[b]

        plgpu.barrier_wait(self.latents_loaded.at[_stage(head)])
        spilt, *held = self.chunks(head)
        self.spare[0] = hardware.load(spilt, MATRIX)
        queries = [self.spare.at[0], *(hardware.load(chunk, MATRIX) for chunk in held)]
        plgpu.barrier_wait(self.ropes_loaded.at[head & 1])
        self.spare[1] = hardware.load(self.ropes.at[head & 1], MATRIX)
        plgpu.commit_smem()

        def pairs(unit: jax.Array) -> Any:
            yield from zip(queries, self.chunks(unit), strict=True)
            plgpu.barrier_wait(self.ropes_loaded.at[unit & 1])  # They were sent for last.
            yield self.spare.at[1], self.ropes.at[unit & 1]
            plgpu.barrier_arrive(self.scored.at[_stage(unit - 1)])

        def score_tile(unit: jax.Array, carry: Any) -> Any:
            (peak, total), key = carry, (unit - origin - 1) * TILE
            total += jnp.where(self.page(b, key)[1], jnp.nan, 0.0)
            plgpu.barrier_wait(self.latents_loaded.at[_stage(unit)])
            pl.when(key + TILE > most)(lambda: self.clear_from(most - key, _stage(unit)))
            scores = scale * hardware.scores(pairs(unit))
            scores = lax.cond(key + TILE > least, partial(self.mask, b, key), lambda x: x, scores)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            weights, decay = jnp.exp2(scores - _across(new_peak, TILE)), jnp.exp2(peak - new_peak)
            self.decays[_stage(unit)] = decay
            self.ropes[unit & 1] = weights.astype(self.ropes.dtype)
            plgpu.commit_smem()
            return new_peak, decay * total + weights.sum(axis=1)

        empty = tuple(hardware.full((TILE,), value, PER_ROW) for value in (LOWEST, 0))
        peak, total = lax.fori_loop(head + 1, end, score_tile, empty)
        self.norms[_stage(end - 1)] = 1 / jnp.maximum(total, TINY) + 0 * total  # Keeps a NaN.
        plgpu.barrier_arrive(self.scored.at[_stage(end - 1)])
        self.lses[b + self.part, self.index] = peak * (1 / _LOG2_E) + jnp.log(total)

    def clear_from(self, row: jax.Array, stage: jax.Array) -> None:
        """Clears the latents past a sequence's end, where a weight of zero would keep a NaN."""
        hardware, per_half = self.plan.hardware, self.width // TILE

        @pl.loop(0, 2 * per_half)
        def _(i: jax.Array) -> None:
            columns = _tile_at(lax.rem(i, per_half) * TILE)
            chunk = self.latents.at[stage, lax.div(i, per_half), :, columns]
            chunk[...] = jnp.where(hardware.iota(0) < row, hardware.load(chunk, MATRIX), 0)

        plgpu.commit_smem()

    def mask(self, b: jax.Array, key: jax.Array, scores: jax.Array) -> jax.Array:
        iota, visible = self.plan.hardware.iota, self.lengths[b, 0]
        for token in range(1, self.lengths.shape[1]):
            later = iota(0) >= token * self.plan.heads - self.index * self.plan.rows
            visible = jnp.where(later, self.lengths[b, token], visible)
        return jnp.where(iota(1) + key < visible, scores, -jnp.inf)

    def summer(self) -> None:
        self.plan.hardware.registers(_SUMMER_REGISTERS, "decrease")
        self.half = lax.axis_index(WARPGROUP) - 1
        self.own_rows = pl.ds(self.index * self.plan.rows, self.plan.rows)
        self.own_columns = pl.ds(self.half * self.width, self.width)
        cursor = self.sequences[0], jnp.int32(0)
        cursor = lax.fori_loop(self.begin, self.begin + STAGES, self.fetch, cursor)
        lax.fori_loop(*self.sequences, self.sum_sequence, cursor)
        plgpu.wait_smem_to_gmem(0)

    def sum_sequence(self, b: jax.Array, cursor: Any) -> Any:
        hardware, (head, end) = self.plan.hardware, self.span(b)

        def times(sums: jax.Array, factors: Any) -> jax.Array:
            return sums * _across(hardware.load(factors, PER_ROW), self.width)

        def sum_tile(unit: jax.Array, carry: Any) -> Any:
            stage, cursor = _stage(unit), self.recycle(unit - 1, carry[1])
            plgpu.barrier_wait(self.scored.at[stage])
            sums, values = times(carry[0], self.decays.at[stage]), self.latents.at[stage, self.half]
            return hardware.accumulate(sums, self.ropes.at[unit & 1], values), cursor

        plgpu.barrier_wait(self.scored.at[_stage(head)])
        sums = hardware.full((TILE, self.width), 0, MATRIX)
        sums, cursor = lax.fori_loop(head + 1, end, sum_tile, (sums, cursor))

        stage, opening = _stage(end - 1), self.starts[b] >= self.first
        self.latents[stage, self.half] = times(sums, self.norms.at[stage]).astype(self.out.dtype)
        plgpu.commit_smem()
        store = partial(
            plgpu.copy_smem_to_gmem, self.latents.at[stage, self.half, : self.plan.rows]
        )
        own = self.own_rows, self.own_columns
        lax.cond(
            opening & (self.starts[b + 1] <= self.stop),
            lambda: store(self.out.at[b, *own]),
            lambda: store(self.pieces.at[self.plan.piece(self.part, opening), *own]),
        )
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        return self.recycle(end - 1, cursor)

    def recycle(self, unit: jax.Array, cursor: Any) -> Any:
        """Refills the buffers of `unit`, once every summer that shares its copies is done."""
        plgpu.commit_smem()  # Also gathers the warps: in a pair, one thread arrives for them all.
        plgpu.barrier_arrive(self.summed.at[_stage(unit)])
        plgpu.barrier_wait(self.summed.at[_stage(unit)])
        return self.fetch(unit + STAGES, cursor)

    def fetch(self, unit: jax.Array, cursor: Any) -> Any:
        """Sends for this half of the latents of `unit`, and for the rotary part of the one before.

        The cursor is the unit's sequence, and the source of the one before: a row of the pool, or
        `~b` for the queries of sequence `b`.
        """
        (b, before), slot = cursor, (unit - 1) & 1

        @pl.when((self.half == 0) & (unit > self.begin) & (unit <= self.stop))
        def _() -> None:
            into = self.ropes.at[slot], self.ropes_loaded.at[slot]
            self.copy(before, self.q_rope, self.kv_rope, slice(None), *into)

        start, stage = self.starts[b], _stage(unit)
        key = jnp.maximum(unit - start - 1, 0) * TILE
        row = self.page(b, key)[0] * self.plan.page + lax.rem(key, self.plan.page)
        source = jnp.where((unit == start) | (unit == self.begin), ~b, row)

        @pl.when(unit < self.stop)
        def _() -> None:
            @pl.when((self.half == 1) & (source >= 0))
            def _() -> None:  # Into L2, since their copy will have only half a step to arrive.
                self.plan.hardware.prefetch(self.kv_rope.at[_tile_at(row)])

            into = self.latents.at[stage, self.half], self.latents_loaded.at[stage]
            self.copy(source, self.q, self.kv, self.own_columns, *into)

        ends = unit + 1 == self.starts[b + 1]
        return jnp.where(ends, jnp.minimum(b + 1, self.batch - 1), b), source

    def page(self, b: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The page of a key of sequence `b`, and whether it had to be moved into the pool."""
        wanted = lax.div(key, self.plan.page)
        column = jnp.minimum(wanted, self.table.shape[1] - 1)
        entry = self.table[b, column]
        page = jnp.maximum(jnp.minimum(entry, self.kv.shape[0] // self.plan.page - 1), 0)
        return page, (column != wanted) | (page != entry)

    def copy(self, source: Any, q: Any, pool: Any, columns: Any, buffer: Any, done: Any) -> None:
        copy, axes = plgpu.copy_gmem_to_smem, PAIR if self.plan.paired else None
        lax.cond(
            source < 0,
            lambda: copy(q.at[~source, self.own_rows, columns], buffer.at[: self.plan.rows], done),
            lambda: copy(pool.at[_tile_at(source), columns], buffer, done, collective_axes=axes),
        )
