"""The seam between the GPU and Pallas's interpreter."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ...core.platforms import BEFORE_0_11

TILE = 64
"""Query rows in a block, keys in a tile, and columns in a chunk of either: a wgmma's height."""
MATRIX, PER_ROW = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA.reduce(1)


def interpreter() -> Any:
    """Settings with which the kernel runs on a CPU, and its races are detected."""
    if not BEFORE_0_11:
        return plgpu.InterpretGPUParams(detect_races=True)  # type: ignore[attr-defined]
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams(detect_races=True)


@dataclass(frozen=True)
class Hardware:
    """The products, layouts and hints, which the interpreter lacks.

    Paging, masks, barriers and the softmax are the same code with and without them.
    """

    real: bool

    def buffer(self, shape: tuple[int, ...], dtype: Any) -> Any:
        transforms = (plgpu.TilingTransform((8, TILE)), plgpu.SwizzleTransform(128))
        return plgpu.SMEM(shape, dtype, transforms=transforms if self.real else ())

    def registers(self, count: int, action: Any) -> None:
        if self.real:
            plgpu.set_max_registers(count, action=action)

    def follow_earlier_kernel(self) -> None:
        """Waits for that kernel's results, so that this one can be launched while it still runs."""
        if self.real:
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()

    def prefetch(self, ref: Any) -> None:
        if self.real:
            plgpu.async_prefetch(ref)

    def full(self, shape: tuple[int, ...], value: float, layout: Any) -> jax.Array:
        x = jnp.full(shape, value, jnp.float32)
        return plgpu.layout_cast(x, layout) if self.real else x

    def iota(self, axis: int) -> jax.Array:
        if self.real:
            return plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), axis, layout=MATRIX)
        return lax.broadcasted_iota(jnp.int32, (TILE, TILE), axis)

    def load(self, ref: Any, layout: Any) -> jax.Array:
        if not self.real:
            return ref[...]
        index = [()] if BEFORE_0_11 else []
        return plgpu.load(ref, *index, layout=layout, optimized=layout is MATRIX)

    def scores(self, pairs: Any) -> jax.Array:
        """The sum of `queries @ keys.T` over `pairs`, each started before the next is drawn."""
        if not self.real:
            return reduce(jnp.add, (_dot(queries[...], keys[...].T) for queries, keys in pairs))

        def product(accumulator: Any) -> jax.Array:
            for queries, keys in pairs:
                plgpu.wgmma(accumulator, queries, keys.transpose((1, 0)))
            return accumulator[...]

        return pl.run_scoped(product, plgpu.ACC((TILE, TILE), jnp.float32))

    def accumulate(self, sums: jax.Array, weights: Any, values: Any) -> jax.Array:
        if not self.real:
            return sums + _dot(weights[...], values[...])
        return pl.run_state(lambda acc: plgpu.wgmma(acc, weights, values))(plgpu.ACC.init(sums))


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.dot(a.astype(jnp.float32), b.astype(jnp.float32))
