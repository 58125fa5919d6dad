"""Paged decode for Hopper GPUs, in Pallas Mosaic GPU. It has not yet run on one.

A thread block takes 64 query rows (heads, times tokens) of one sequence over one share of its keys.
Heads are the rows of the matrix products, so each tile of latents is loaded once and serves them
all as both keys and values. The shares are merged by their log-sum-exps afterwards.

A 64 x 512 float32 accumulator is half of an SM's registers, so two warpgroups hold half of the
columns each. Both compute the scores, which spares an exchange of probabilities and costs
arithmetic: it suits the shapes that are bound by bandwidth.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..core.softmax import LOWEST
from .merge import merge_attention

_ROWS = 64  # The height of a wgmma.
# Queries and each tile of keys take 72 KiB, so two tiles in flight fill 216 of the 227 there are.
_KEYS, _STAGES = 64, 2
WARPGROUPS = 2
_BLOCKS_WANTED = 132  # An H100's SMs. Shared memory leaves room for one block on each.
_MOST_SPLITS = 64
_LOG2_E = math.log2(math.e)


def takes(dtypes: set[Any], latent: int, rope: int, page: int) -> bool:
    """Whether these operands fit the kernel's tiles and shared memory."""
    half = dtypes in ({jnp.dtype(jnp.float16)}, {jnp.dtype(jnp.bfloat16)})
    return half and latent in (128, 256, 512) and rope == 64 and page % _KEYS == 0


def interpreter() -> Any:
    """Settings with which the kernel runs on a CPU, and its races are detected."""
    if hasattr(plgpu, "InterpretGPUParams"):
        return plgpu.InterpretGPUParams(detect_races=True)
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams  # Before jax 0.11.

    return InterpretGPUParams(detect_races=True)


@dataclass(frozen=True)
class _Hardware:
    """The seam: the two products and the layout hints, which the interpreter lacks.

    Paging, masks, barriers and the softmax are the same code on both sides of it.
    """

    real: bool

    def buffer(self, shape: tuple[int, ...], dtype: Any) -> Any:
        transforms = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
        return plgpu.SMEM(shape, dtype, transforms=transforms if self.real else ())

    def hint(self, x: jax.Array) -> jax.Array:
        """Lays a matrix, or a value for each of its rows, out as an accumulator is."""
        layout = plgpu.Layout.WGMMA if x.ndim == 2 else plgpu.Layout.WGMMA.reduce(1)
        return plgpu.layout_cast(x, layout) if self.real else x

    def iota(self, shape: tuple[int, int], axis: int) -> jax.Array:
        if self.real:
            return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)
        return lax.broadcasted_iota(jnp.int32, shape, axis)

    def per_row(self, ref: Any) -> jax.Array:
        if not self.real:
            return ref[...]
        return plgpu.load(ref, (), layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)

    def scores(self, pairs: list[tuple[Any, Any]]) -> jax.Array:
        """The sum of `queries @ keys.T` over pairs of refs in shared memory."""
        if not self.real:
            return sum(_dot(q[...], k[...].T) for q, k in pairs)  # type: ignore[return-value]

        def product(accumulator: Any) -> jax.Array:
            for queries, keys in pairs:
                plgpu.wgmma(accumulator, queries, keys.transpose((1, 0)))
            return accumulator[...]

        return pl.run_scoped(product, plgpu.ACC((_ROWS, _KEYS), jnp.float32))

    def accumulate(self, total: jax.Array, weights: jax.Array, values: Any) -> jax.Array:
        if not self.real:
            return total + _dot(weights, values[...])
        return pl.run_state(lambda acc: plgpu.wgmma(acc, weights, values))(plgpu.ACC.init(total))


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.dot(a.astype(jnp.float32), b.astype(jnp.float32))


def _across(per_row: jax.Array, width: int) -> jax.Array:
    return lax.broadcast_in_dim(per_row, (_ROWS, width), [0])


def _kernel(
    hardware: _Hardware,
    q_ref: Any,
    q_rope_ref: Any,
    kv_ref: Any,
    kv_rope_ref: Any,
    table_ref: Any,
    length_ref: Any,
    visible_ref: Any,
    scale_ref: Any,
    out_ref: Any,
    lse_ref: Any,
    q: Any,
    q_rope: Any,
    latents: Any,
    ropes: Any,
    queries_loaded: Any,
    keys_loaded: Any,
    meeting: Any,
) -> None:
    b, split, group = map(lax.axis_index, ("batch", "split", "warpgroup"))
    rows = pl.ds(lax.axis_index("rows") * _ROWS, _ROWS)
    width, page, length = q.shape[-1], kv_ref.shape[1], length_ref[b]
    tiles = lax.div(length + (_KEYS - 1), _KEYS)
    share = lax.div(tiles + (out_ref.shape[0] - 1), out_ref.shape[0])
    first = split * share
    steps = jnp.maximum(jnp.minimum(share, tiles - first), 0)

    def meet() -> None:
        plgpu.commit_smem()  # Orders this warpgroup's own accesses before the asynchronous ones.
        plgpu.barrier_arrive(meeting)
        plgpu.barrier_wait(meeting)

    def fetch(step: Any, stage: Any) -> None:
        @pl.when((group == 0) & (step < steps))
        def _() -> None:
            key = (first + step) * _KEYS
            where = table_ref[b, lax.div(key, page)], pl.ds(lax.rem(key, page), _KEYS)
            for half in range(WARPGROUPS):
                source = kv_ref.at[*where, pl.ds(half * width, width)]
                plgpu.copy_gmem_to_smem(source, latents.at[stage, half], keys_loaded.at[stage])
            plgpu.copy_gmem_to_smem(kv_rope_ref.at[where], ropes.at[stage], keys_loaded.at[stage])

    @pl.when(group == 0)
    def _() -> None:
        for half in range(WARPGROUPS):
            source = q_ref.at[b, rows, pl.ds(half * width, width)]
            plgpu.copy_gmem_to_smem(source, q.at[half], queries_loaded)
        plgpu.copy_gmem_to_smem(q_rope_ref.at[b, rows], q_rope, queries_loaded)

    for stage in range(_STAGES):
        fetch(stage, stage)
    visible, scale = hardware.per_row(visible_ref.at[b, rows]), scale_ref[0] * _LOG2_E
    plgpu.barrier_wait(queries_loaded)

    def attend_tile(step: Any, carry: Any) -> Any:
        peak, total, weighted = carry
        stage, key = lax.rem(step, _STAGES), (first + step) * _KEYS
        values = latents.at[stage, group]
        plgpu.barrier_wait(keys_loaded.at[stage])

        @pl.when(key + _KEYS > length)
        def _() -> None:  # A weight of zero would keep a NaN in a row past the end.
            used = key + hardware.iota((_KEYS, width), 0) < length
            values[...] = jnp.where(used, hardware.hint(values[...]), 0)
            meet()

        pairs = [(q.at[half], latents.at[stage, half]) for half in range(WARPGROUPS)]
        scores = scale * hardware.scores([*pairs, (q_rope, ropes.at[stage])])
        seen = key + hardware.iota((_ROWS, _KEYS), 1) < _across(visible, _KEYS)
        scores = jnp.where(seen, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, decay = jnp.exp2(scores - _across(new_peak, _KEYS)), jnp.exp2(peak - new_peak)
        weighted = weighted * _across(decay, width)
        weighted = hardware.accumulate(weighted, weights.astype(q.dtype), values)
        meet()  # Both warpgroups have finished with this stage.
        fetch(step + _STAGES, stage)
        return new_peak, decay * total + weights.sum(axis=1), weighted

    start = [((_ROWS,), LOWEST), ((_ROWS,), 0), ((_ROWS, width), 0)]
    carry = tuple(hardware.hint(jnp.full(shape, value, jnp.float32)) for shape, value in start)
    peak, total, weighted = lax.fori_loop(0, steps, attend_tile, carry)
    divisor = _across(jnp.maximum(total, jnp.finfo(jnp.float32).tiny), width)
    out_ref[split, b, rows, pl.ds(group * width, width)] = weighted / divisor

    @pl.when(group == 0)
    def _() -> None:
        lse_ref[split, b, rows] = peak * (1 / _LOG2_E) + jnp.log(total)


def attend(
    q: jax.Array,
    q_rope: jax.Array,
    kv: jax.Array,
    kv_rope: jax.Array,
    table: jax.Array,
    lengths: jax.Array,
    scale: jax.Array,
    *,
    interpret: Any = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the float32 output [B, G * H, C] and log-sum-exp [B, G * H].

    q, q_rope: [B, G * H, width]. kv, kv_rope: [N, S, width]. lengths: [B, G]. Every page that a
    length reaches must be in the pool, since the copies are not checked.
    """
    (batch, count, latent), rope, dtype = q.shape, q_rope.shape[-1], q.dtype
    blocks, width = -(-count // _ROWS), latent // WARPGROUPS
    wanted = _BLOCKS_WANTED if interpret is None else 2 * batch * blocks  # It runs them in turn.
    splits = min(max(wanted // (batch * blocks), 1), _MOST_SPLITS)
    visible = jnp.repeat(lengths, count // lengths.shape[1], axis=1)
    q, q_rope, visible = (
        jnp.pad(x, [(0, 0), (0, blocks * _ROWS - count), (0, 0)][: x.ndim])
        for x in (q, q_rope, visible)
    )
    hardware, copies = _Hardware(real=interpret is None), WARPGROUPS + 1
    outs, lses = plgpu.kernel(
        partial(_kernel, hardware),
        out_type=(
            jax.ShapeDtypeStruct((splits, *q.shape), jnp.float32),
            jax.ShapeDtypeStruct((splits, *visible.shape), jnp.float32),
        ),
        scratch_types=(
            hardware.buffer((WARPGROUPS, _ROWS, width), dtype),
            hardware.buffer((_ROWS, rope), dtype),
            hardware.buffer((_STAGES, WARPGROUPS, _KEYS, width), dtype),
            hardware.buffer((_STAGES, _KEYS, rope), dtype),
            plgpu.Barrier(num_arrivals=copies),
            plgpu.Barrier(num_arrivals=copies, num_barriers=_STAGES),
            plgpu.Barrier(num_arrivals=WARPGROUPS),
        ),
        # Blocks of the same keys are neighbours, so that the second finds them in L2.
        grid=(batch, splits, blocks),
        grid_names=("batch", "split", "rows"),
        num_threads=WARPGROUPS,
        thread_name="warpgroup",
        # The default differs between versions, and Warpgroup finds no layouts for this kernel.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpret,
    )(q, q_rope, kv, kv_rope, table, lengths.max(axis=1), visible, scale.reshape(1))
    return merge_attention(outs[:, :, :count], lses[:, :, :count])
