"""Which implementation of paged attention runs."""

import contextvars
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..core.bits import Bits, from_bits
from ..core.platforms import on_card
from . import looped, parallel
from .paged import Paged

BACKENDS = ("auto", "loop", "xla", "pallas", "pallas-interpret")

_setting: contextvars.ContextVar[tuple[str, set[str]] | None] = contextvars.ContextVar(
    "backend", default=None
)


def check(backend: str) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"Unknown backend {backend!r}. Use one of: {', '.join(BACKENDS)}.")
    return backend


class using:
    """Makes `backend` the default in the block, and collects the names of those that ran."""

    def __init__(self, backend: str) -> None:
        self._backend = backend

    def __enter__(self) -> set[str]:
        self._token = _setting.set((self._backend, ran := set[str]()))
        return ran

    def __exit__(self, *_: object) -> None:
        _setting.reset(self._token)


def choose(backend: str | None, operands: list[Any], plain: bool) -> str:
    """The back end for `operands` (q, q_rope, kv, kv_rope). `plain` means ND, with no extras."""
    default, ran = _setting.get() or ("auto", set())
    chosen = check(backend or default)
    if chosen == "auto":
        chosen = "xla" if on_card() else "loop"
    if chosen.startswith("pallas") and not (plain and _fits_pallas(*operands)):
        chosen = "xla"
    ran.add(chosen)
    return chosen


def _fits_pallas(q: Any, q_rope: Any, kv: Any, kv_rope: Any) -> bool:
    from . import mosaic  # Importing Pallas takes a second.

    if q_rope is None or kv_rope is None or len(kv.shape) != 4:
        return False
    dtypes = {jnp.dtype(x.dtype) for x in (q, q_rope, kv, kv_rope)}
    return mosaic.takes(dtypes, kv.shape[-1], kv_rope.shape[-1], kv.shape[1])


def attend(p: Paged, backend: str) -> tuple[Bits, jax.Array]:
    if backend == "loop":
        return looped.attend(p)
    if backend == "xla":
        return lax.platform_dependent(
            p, cpu=partial(parallel.attend, in_flight=4), default=parallel.attend
        )
    from . import interpreted, mosaic

    kernel = mosaic.attend if backend == "pallas" else interpreted.attend
    sound = jax.vmap(p.sound)(jnp.arange(len(p.table)))
    out, lse = kernel(
        from_bits(p.queries.q),
        from_bits(p.queries.q_rope),
        from_bits(p.pools[0])[:, :, 0],
        from_bits(p.pools[1])[:, :, 0],
        p.table.astype(jnp.int32),
        p.lengths.clip(0) * sound[:, None],
        p.queries.scale[0, 0],
    )
    return p.finished(out, lse)
