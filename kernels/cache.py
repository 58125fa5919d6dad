"""Preparing tokens for a paged cache, and writing them there as a pure function."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .attention.checks import expect
from .attention.decode import Indices
from .attention.pages import Layout, page_size
from .core.bits import Bits, Operand, narrow, widen
from .core.programs import jit
from .norm import scaled_norm
from .quant import round_to_int8
from .rope import rotate_pairs


@partial(jit, static_argnames="layout")
def write_cache(cache: Operand, slots: Indices, rows: Operand, *, layout: Layout = "nd") -> Any:
    """Returns `cache` with `rows[t]` in slot `slots[t]`, that is, page * S + row.

    Slots outside the cache, such as -1, are skipped; which of two equal ones wins is unspecified.
    The result is a new array. For a write in place, donate the cache to a `jit` of your own, or
    carry it through `scan`.

    Args:
        cache: "nd" [N, S, 1, C] or "nz" [N, C / c, S, c].
        slots: int32 [T].
        rows: [T, C] or [T, 1, C], rounded to the cache's dtype.
    """
    if layout not in ("nd", "nz"):
        raise ValueError(f'layout: expected "nd" or "nz", got {layout!r}.')
    expect("cache", cache, jnp.number, ("N", "S", 1, "C") if layout == "nd" else tuple("NKSc"))
    expect("slots", slots, jnp.integer, ("T",))
    size, (blocks, *_, run) = page_size(cache, layout), cache.shape
    width = run * cache.shape[2 if layout == "nd" else 1]
    expect("rows", rows, jnp.number, (len(slots), width), (len(slots), 1, width))
    values = widen(rows).reshape(len(slots), -1, run)
    page = jnp.where(slots < 0, blocks, slots // size)
    where = (page, slots % size) if layout == "nd" else (page, slice(None), slots % size)
    if isinstance(cache, Bits):
        bits = narrow(values, cache.dtype).array
        return Bits(cache.array.at[where].set(bits, mode="drop"), cache.dtype)
    return jnp.asarray(cache).at[where].set(values.astype(cache.dtype), mode="drop")


@jit
def with_means(
    rows: jax.Array, at: jax.Array, data: jax.Array, firsts: jax.Array, counts: jax.Array, step: int
) -> jax.Array:
    """Puts in row `at[i]` of `rows` the mean of `counts[i]` rows of `data`.

    Those lie `step` apart from row `firsts[i]` on, and are summed in float32, in order.
    """

    def add(index: jax.Array, sums: jax.Array) -> jax.Array:
        more = widen(jnp.take(data, firsts + index * step, axis=0, mode="clip"))
        return jnp.where((index < counts)[:, None], sums + more, sums)

    sums = jax.lax.fori_loop(1, counts.max(), add, widen(data[firsts]))
    means = narrow(sums / counts[:, None], data.dtype)
    return rows.view(means.array.dtype).at[at].set(means.array).view(rows.dtype)


@jit
def kv_rms_norm_rope(
    kv: Bits,
    cos: Bits,
    sin: Bits,
    v: Bits | None,
    gamma: Bits,
    scales: tuple[Operand | None, Operand | None],
    epsilon: ArrayLike,
) -> tuple[Operand, ...]:
    """The key and latent rows as their caches hold them (int8 given a scale), then unquantised.

    Without `v`, `kv` [N, C + R] is a latent to normalise and R channels to rotate. With it, all of
    `kv` is normalised, its first R channels are then rotated, and `v` stands in for the latent.
    """
    x, width, rotary = widen(kv), gamma.shape[0], cos.shape[-1]
    normed, _ = scaled_norm(x[:, :width], gamma, epsilon)
    if v is None:
        rows = rotate_pairs(x[:, width:], cos, sin), normed
    else:
        rows = normed.at[:, :rotary].set(rotate_pairs(normed[:, :rotary], cos, sin)), widen(v)
    stored = (
        narrow(row, kv.dtype) if scale is None else round_to_int8(row * widen(scale))
        for row, scale in zip(rows, scales, strict=True)
    )
    return *stored, *(narrow(row, kv.dtype) for row in rows)
