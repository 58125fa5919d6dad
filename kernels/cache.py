"""Writing tokens into a paged cache, as a pure function."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from .bits import Bits, Operand, narrow, widen
from .checks import expect
from .decode import Indices
from .pages import Layout, page_size

__all__ = ["write_cache"]


@partial(jax.jit, static_argnames="layout")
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
    values, page = (
        widen(rows).reshape(len(slots), -1, run),
        jnp.where(slots < 0, blocks, slots // size),
    )
    where = (page, slots % size) if layout == "nd" else (page, slice(None), slots % size)
    if isinstance(cache, Bits):
        return Bits(
            cache.array.at[where].set(narrow(values, cache.dtype).array, mode="drop"), cache.dtype
        )
    return jnp.asarray(cache).at[where].set(values.astype(cache.dtype), mode="drop")
