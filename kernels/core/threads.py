"""Runs XLA's CPU programs side by side, which it does only for calls from different threads."""

import collections
import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from .platforms import default_device

_NAME = "sim-npu-kernel"
_MOST_THREADS = 8  # Each holds an output for a whole batch, or a copy of one head's keys.

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def is_eager() -> bool:
    """Whether this thread is outside `jit`, `grad` and the like, so that values are concrete."""
    return bool(get_opaque_trace_state() == _EAGER)


@functools.cache
def dispatch_inline() -> None:
    """Has CPU programs run in the thread that calls them, which saves most of a small call's time.

    JAX reads this as it starts, so it changes nothing for a program that has used JAX already.
    It is set only once, so a later `jax.config.update` wins, as does the variable of that name.
    """
    name = "jax_cpu_enable_async_dispatch"
    jax.config.update(name, os.environ.get(name.upper(), "").lower() in ("1", "true"))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count() -> int:
    return min(cores(), _MOST_THREADS)


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_THREADS - 1, _NAME)


def is_alone() -> bool:
    """Whether the process has no other thread, bar those that only help a caller."""
    return sum(not thread.name.startswith(_NAME) for thread in threading.enumerate()) == 1


def in_threads(task: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`task` of each item. The caller works too, so a task may itself call this."""
    device = default_device()  # A setting of each thread, so hand it on.
    results, indices = [None] * len(items), iter(range(len(items)))

    def work() -> None:
        try:
            with jax.default_device(device):
                for index in indices:
                    results[index] = task(items[index])
        finally:
            collections.deque(indices, maxlen=0)  # After a failure, nobody starts another.

    helping = []
    with contextlib.suppress(RuntimeError):  # Once the main thread has ended, nobody can help.
        for _ in range(min(thread_count(), len(items)) - 1):
            helping.append(_helpers().submit(contextvars.copy_context().run, work))
    try:
        work()
    finally:
        started = [helper for helper in helping if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
    return results
