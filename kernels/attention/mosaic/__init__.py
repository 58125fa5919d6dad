"""Paged decode for Hopper GPUs, in Pallas Mosaic GPU.

Heads are the rows of the matrix products, so each tile of latents is loaded once and serves them
all as both keys and values.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...core.platforms import BEFORE_0_11
from .block import STAGES, WARPGROUPS, Block
from .hardware import TILE, Hardware
from .join import join
from .plan import PAIR, PART, ROWS, SEQUENCE, WARPGROUP, Plan, count_parts, first_units

_MOST_SEQUENCES = 8192  # Finding their first units takes quadratic time.
_MOST_TOKENS = 16  # The mask is unrolled over them.


def takes(dtypes: set[Any], latent: int, rope: int, page: int, batch: int, tokens: int) -> bool:
    """Whether these operands fit the kernel's tiles and shared memory."""
    half = dtypes in ({jnp.dtype(jnp.float16)}, {jnp.dtype(jnp.bfloat16)})
    few = 0 < batch <= _MOST_SEQUENCES and 0 < tokens <= _MOST_TOKENS
    return half and few and latent in (128, 256, 512) and rope == TILE and page % TILE == 0


@jax.enable_x64(False)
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
    """Returns the output [B, G * H, C] in the dtype of `q`, and the float32 log-sum-exp [B, G * H].

    q, q_rope: [B, G * H, width]. kv, kv_rope: [N, S, width]. table: int32 [B, M]. lengths: int32
    [B, G]. A token that sees no key gets 0 and -inf. A sequence that leaves its table or the pool
    gets NaN.
    """
    (batch, count, latent), dtype, hardware = q.shape, q.dtype, Hardware(real=interpret is None)
    blocks = pl.cdiv(count, TILE)
    rows = 8 * pl.cdiv(count, 8 * blocks)
    q, q_rope = (jnp.pad(x, [(0, 0), (0, rows * blocks - count), (0, 0)]) for x in (q, q_rope))
    # One block fills an SM. The interpreter runs blocks in turn, and needs only a few cuts.
    most = max(getattr(jax.devices()[0], "core_count", 132) // blocks, 1) if hardware.real else 3
    paired = blocks % 2 == 0 and (hardware.real or not BEFORE_0_11)
    plan = Plan(
        hardware, count // lengths.shape[1], kv.shape[1], rows, paired, count_parts(most, batch)
    )
    starts = first_units(lengths, table.shape[1] * plan.page)

    # The default semantics differ between versions. Nothing here reduces across warps.
    options = partial(
        plgpu.CompilerParams,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        approx_math=True,
        reduction_scratch_bytes=0,
    )
    pools = kv.reshape(-1, latent), kv_rope.reshape(-1, TILE)
    summed = partial(plgpu.ClusterBarrier, collective_axes=(PAIR,)) if paired else plgpu.Barrier
    out, pieces, lses = plgpu.kernel(
        lambda *refs: Block(plan, *refs).run(),
        out_type=(
            jax.ShapeDtypeStruct(q.shape, dtype),
            jax.ShapeDtypeStruct((2 * plan.parts, *q.shape[1:]), dtype),
            jax.ShapeDtypeStruct((batch + plan.parts, blocks, TILE), jnp.float32),
        ),
        scratch_types=(
            hardware.buffer((STAGES, 2, TILE, latent // 2), dtype),
            hardware.buffer((2, TILE, TILE), dtype),
            hardware.buffer((2, TILE, TILE), dtype),
            plgpu.SMEM((STAGES, TILE), jnp.float32),
            plgpu.SMEM((STAGES, TILE), jnp.float32),
            plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
            plgpu.Barrier(num_barriers=2),
            plgpu.Barrier(num_barriers=STAGES),
            summed(num_arrivals=2, num_barriers=STAGES),
        ),
        grid=(plan.parts, blocks // 2 if paired else blocks),
        grid_names=(PART, ROWS),
        cluster=(2,) if paired else (),
        cluster_names=(PAIR,) if paired else (),
        num_threads=WARPGROUPS,
        thread_name=WARPGROUP,
        kernel_name="attend",
        compiler_params=options(),
        interpret=interpret,
    )(q, q_rope, *pools, table, lengths, starts, scale.reshape(1))

    at_once = min(max(1 << (plan.parts // batch).bit_length(), 2), 32)
    each = max(16 // at_once, 1)
    result = jax.new_ref(out, memory_space=None if hardware.real else plgpu.GMEM)
    lse = pl.kernel(  # In jax 0.10, plgpu.kernel cannot update an array in place.
        partial(join, plan, each, at_once),
        out_type=jax.ShapeDtypeStruct(q.shape[:2], jnp.float32),
        mesh=plgpu.Mesh(grid=(batch, q.shape[1] // each), grid_names=(SEQUENCE, ROWS)),
        name="join",
        compiler_params=options(unsafe_no_auto_barriers=True),  # It reads nothing that it writes.
        interpret=interpret,
    )(result, pieces, lses, starts)
    # If the caller puts the output into a larger array, as `scan` does, XLA would have the second
    # kernel write straight there, and so lose what the first one wrote.
    return lax.optimization_barrier(jax.freeze(result))[:, :count], lse[:, :count]
