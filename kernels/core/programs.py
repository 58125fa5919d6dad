"""How kernels are compiled, for which platform, and how many of their programs are kept."""

import collections
import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import lax
from jaxlib.version import __version_info__ as _jaxlib

from .platforms import on_card
from .threads import is_eager

QUICK_TO_COMPILE = {"xla_cpu_use_fusion_emitters": False} if _jaxlib <= (0, 10, 2) else {}
"""XLA's older code generator, which later releases lack, compiles in 40% less time. Its code is as
fast, except in attention's loops: prefill would take twice as long."""

WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
"""Left alone, XLA uses only half of each AVX-512 register."""

IN_TURN = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
"""Keeps a program's steps in the calling thread. That halves the time of a short sequence, but
costs a batch of long ones a quarter."""

_AS_WRITTEN = {"xla_allow_excess_precision": False}
"""On a GPU, XLA would otherwise drop a rounding to half precision that a widening follows."""

_MOST_SIZES, _DROPS_PER_SWEEP = 24, 4
_drops = itertools.count(1)
_sizes: dict[Any, set[tuple[int, ...]]] = collections.defaultdict(set)

# Whether what is being traced is for a card, or None until it is lowered. JAX's caches key on it.
_target = jax.make_user_context(None)


def for_card() -> bool | None:
    """Whether the program in hand is for an accelerator. None where only lowering will tell."""
    return on_card() if is_eager() else _target.value


def by_platform(host: Callable[..., Any], card: Callable[..., Any], *args: Any) -> Any:
    """`host(*args)` for a CPU and `card(*args)` for an accelerator, whose results must be alike.

    In a kernel that was called eagerly, `on_card` has decided, and only that one is traced. Inside
    a user's `jit` or `jax.export` both are, and the platform that it is lowered for keeps its own.
    """
    if (known := for_card()) is not None:
        return (card if known else host)(*args)
    return lax.platform_dependent(*args, cpu=_aimed(host, False), default=_aimed(card, True))


def per_platform(function: Callable[..., Any]) -> Callable[..., Any]:
    """`by_platform` for one function that asks `for_card` itself, which then always knows."""

    @functools.wraps(function)
    def either(*args: Any, **kwargs: Any) -> Any:
        bound = functools.partial(function, *args, **kwargs)
        return by_platform(bound, bound)

    return either


def _aimed(function: Callable[..., Any], card: bool) -> Callable[..., Any]:
    @functools.wraps(function)
    def aimed(*args: Any, **kwargs: Any) -> Any:
        with _target(card):
            return function(*args, **kwargs)

    return aimed


class jit:
    """`jax.jit`, with options for XLA's CPU back end that yield to the user's `XLA_FLAGS`.

    JAX takes options only for a whole program, so inside another `jit` they are left out.
    Called eagerly, it tells `for_card` the platform, and keeps each platform's traces apart.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        xla: Mapping[str, Any] = QUICK_TO_COMPILE,
        **options: Any,
    ) -> None:
        flags = os.environ.get("XLA_FLAGS", "")
        ours = {name: value for name, value in xla.items() if name not in flags}
        self._plain: Any = jax.jit(function, **options)
        self._tuned: Any = jax.jit(_aimed(function, False), compiler_options=ours, **options)
        self._card: Any = jax.jit(_aimed(function, True), compiler_options=_AS_WRITTEN, **options)
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.chosen()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Such as `lower` and `eval_shape`."""
        if name in ("_plain", "_tuned", "_card"):  # As while it is being copied.
            raise AttributeError(name)
        return getattr(self.chosen(), name)

    def clear_cache(self) -> None:
        for each in (self._plain, self._tuned, self._card):
            each.clear_cache()

    def chosen(self) -> Any:
        if not is_eager():
            return self._plain
        return self._card if on_card() else self._tuned


def make_room(jitted: Any, shape: tuple[int, ...]) -> None:
    """Drops its programs if this is one size too many. Those in use are then made again."""
    if shape not in (known := _sizes[jitted]):
        if len(known) >= _MOST_SIZES:
            known.clear()
            jitted.clear_cache()
            # JAX also remembers each shape in caches of its own, at about 0.2 MiB for each size.
            # Only dropping every program empties those, so that is done seldom.
            if next(_drops) % _DROPS_PER_SWEEP == 0 and is_eager():
                jax.clear_caches()
            _give_back()
        known.add(shape)


def _give_back() -> None:
    """Returns freed memory to the system. Unasked, glibc keeps all that lies below a live block."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
