"""Shape and dtype checks for the paged kernel. They run when it is traced, not on each call."""

from typing import Any

import jax.numpy as jnp

from ..core.bits import Bits, Operand
from .paged import Paged
from .pages import page_size


def check_decode(p: Paged) -> None:
    """Raises ValueError unless these are arguments that `mla_decode` can take together."""
    (q, q_rope, scale, bias), (kv, kv_rope, values) = p.queries, p.pools
    quant, layout = p.quant, p.layout
    if layout not in ("nd", "nz"):
        raise ValueError(f"layout: expected 'nd' or 'nz', got {layout!r}.")
    latent = jnp.floating if quant is None else jnp.int8
    expect("q", q, latent, ("B", "H", "C"), ("B", "G", "H", "C"))
    *tokens, heads, width = q.shape
    batch = tokens[0]
    if q_rope is not None:
        expect("q_rope", q_rope, jnp.floating, (*tokens, heads, "R"))
    if q_rope is None or kv_rope is None:
        if q_rope is not kv_rope or layout != "nd" or quant is not None:
            raise ValueError(
                "A fused pool takes None for both q_rope and kv_rope, layout 'nd' and no quant."
            )
        expect("kv", kv, latent, ("N", "S", 1, width))
    elif layout == "nd":
        expect("kv", kv, latent, ("N", "S", 1, width))
        expect("kv_rope", kv_rope, jnp.floating, (*kv.shape[:3], q_rope.shape[-1]))
    else:
        expect("kv", kv, latent, ("N", "C/c", "S", "c"))
        expect("kv_rope", kv_rope, jnp.floating, (kv.shape[0], "R/c", page_size(kv, layout), "c"))
        for name, pool, query in (("kv", kv, q), ("kv_rope", kv_rope, q_rope)):
            if pool.shape[1] * pool.shape[3] != query.shape[-1]:
                raise ValueError(
                    f"{name}: expected dimensions 1 and 3 to multiply to the query's width "
                    f"{query.shape[-1]}, got {list(pool.shape)}. Is the layout really 'nz'?"
                )
    expect("block_table", p.table, jnp.integer, (batch, "M"))
    expect("lengths", p.lengths, jnp.integer, (batch,), tuple(tokens))
    expect("scale", scale, jnp.number, (), (*tokens, heads))
    if bias is not None:
        expect("bias", bias, jnp.floating, (*tokens, "W"))
    if p.bias_start is not None:
        if bias is None:
            raise ValueError("bias_start: got one without a bias. Pass both or neither.")
        expect("bias_start", p.bias_start, jnp.integer, (batch,))
    if quant is not None:
        expect("qk_descale", quant.qk_descale, jnp.floating, (heads,))
        expect("pv_descale", quant.pv_descale, jnp.floating, (heads,))
        if quant.tile < 1:
            raise ValueError(f"tile: expected a positive number of keys, got {quant.tile}.")
    if p.first is not None:
        expect("first_key", p.first, jnp.integer, tuple(tokens))
    if values is not None:
        expect("values", values, latent, kv.shape)
    if p.value_width is not None and not 0 < p.value_width <= width:
        raise ValueError(f"value_width: expected 1 to {width}, got {p.value_width}.")


def expect(name: str, x: Operand, kind: Any, *shapes: tuple[int | str, ...]) -> None:
    """Requires a dtype of `kind` and one of `shapes`, where a name stands for any size above 0."""
    dtype = jnp.dtype(x.dtype)
    if not any(len(shape) == len(x.shape) and all(map(_fits, x.shape, shape)) for shape in shapes):
        wanted = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in dict.fromkeys(shapes))
        empty = " No dimension may be 0." if 0 in x.shape else ""
        raise ValueError(f"{name}: expected shape {wanted}, got {list(x.shape)}.{empty}")
    if not jnp.issubdtype(dtype, kind):
        hint = (
            " An int8 q and kv go with quant=Int8(...)."
            if name == "kv" or (name == "q" and dtype == jnp.int8)
            else ""
        )
        raise ValueError(f"{name}: expected {kind.__name__} values, got {dtype}.{hint}")
    if isinstance(x, Bits) and x.array.dtype != f"uint{8 * dtype.itemsize}":
        raise ValueError(
            f"{name}: expected Bits of {dtype} to hold uint{8 * dtype.itemsize}, got "
            f"{x.array.dtype}. Use `array.view`."
        )


def _fits(size: int, wanted: int | str) -> bool:
    return size > 0 if isinstance(wanted, str) else size == wanted
