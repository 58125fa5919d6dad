"""Which implementation of paged attention runs."""

import contextvars
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from ..core.bits import Bits, as_bits, from_bits
from ..core.platforms import BEFORE_0_11, is_hopper, on_card
from ..core.threads import is_eager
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


def require_hopper(device: Any = None) -> None:
    if not is_hopper(device):
        raise ValueError(
            "The pallas backend needs a GPU of the Hopper family, such as an H100. Use "
            '"xla" on another accelerator, and "pallas-interpret" on a CPU.'
        )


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
    """The back end for `operands` (q, q_rope, kv, kv_rope). `plain` means ND, with no extras.

    It stays "auto" for the Hopper kernel as a default: the operands may yet lie elsewhere.
    """
    default, ran = _setting.get() or ("auto", set())
    chosen = check(backend or default)
    if chosen == "auto" and not on_card():
        chosen = "loop"
    elif chosen == "auto" and (BEFORE_0_11 or not is_hopper()):
        chosen = "xla"  # Before jax 0.11 the Hopper kernel has never been checked on a GPU.
    elif chosen == "pallas" and is_eager():
        require_hopper()
    if chosen not in ("loop", "xla") and not (plain and _fits_pallas(*operands)):
        chosen = "xla"
    ran.add("pallas" if chosen == "auto" else chosen)
    return chosen


def _fits_pallas(q: Any, q_rope: Any, kv: Any, kv_rope: Any) -> bool:
    from . import mosaic  # Importing Pallas takes a second.

    if q_rope is None or kv_rope is None or len(kv.shape) != 4 or len(q.shape) < 3:
        return False
    dtypes = {jnp.dtype(x.dtype) for x in (q, q_rope, kv, kv_rope)}
    sizes = kv.shape[-1], kv_rope.shape[-1], kv.shape[1], q.shape[0], math.prod(q.shape[1:-2])
    return mosaic.takes(dtypes, *sizes)


def attend(p: Paged, backend: str) -> tuple[Bits, jax.Array]:
    if backend == "loop":
        return looped.attend(p)
    if backend == "xla":
        return parallel.attend(p)
    from . import interpreted, mosaic

    if backend == "auto":
        on_hopper = partial(_in_pallas, mosaic.attend)
        return lax.platform_dependent(p, cuda=on_hopper, default=parallel.attend)
    return _in_pallas(mosaic.attend if backend == "pallas" else interpreted.attend, p)


def _in_pallas(kernel: Callable[..., Any], p: Paged) -> tuple[Bits, jax.Array]:
    if not BEFORE_0_11:  # There, this rule cannot go round a kernel that updates in place.
        kernel = sequential_vmap(kernel)
    out, lse = kernel(
        from_bits(p.queries.q),
        from_bits(p.queries.q_rope),
        from_bits(p.pools[0])[:, :, 0],
        from_bits(p.pools[1])[:, :, 0],
        p.table.astype(jnp.int32),
        p.lengths,
        p.queries.scale[0, 0],
    )
    return as_bits(out), lse
