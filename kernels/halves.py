"""Runs the two halves of a large batch at the same time on a CPU.

XLA's CPU back end runs a program's loops one after another and shares each step among its
threads, which then spend much of their time waking each other. Two programs, dispatched from two
threads, run side by side instead: 1.3 to 1.5 times as fast on two cores.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

__all__ = ["in_halves"]

# Work is counted in query-key pairs. Reading a key costs about as much as 16 queries, and starting
# a sequence as much as 128 keys. Below about 12 ms of it, the second dispatch does not pay.
_READ_COST, _START_COST, _LEAST_WORK = 16, 128, 2**20


def in_halves(kernel: Callable[[Any], Any], lengths: Any, rows: int) -> Any:
    """Returns `kernel(lengths)`, bit for bit, from two concurrent calls where that is faster.

    Each call sees the other's sequences as empty, so both use the program compiled for the whole
    batch. Results must have the batch first. `rows` is the number of queries per sequence.
    """
    cut = _cut(lengths, rows)
    if cut is None:
        return kernel(lengths)
    front, back = np.array(lengths), np.array(lengths)
    front[cut:] = back[:cut] = 0
    first = kernel(front)  # Compiles if it must, then returns while the program runs.
    if isinstance(jax.tree.leaves(first)[0], jax.core.Tracer):  # The unused call is dropped.
        return kernel(lengths)
    device = jax.config.values["jax_default_device"]  # A setting of each thread, so hand it on.
    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(jax.default_device(device)(kernel), back)

    def join(a: jax.Array, b: jax.Array) -> jax.Array:  # In NumPy, which compiles nothing.
        whole = np.concatenate([np.asarray(a)[:cut], np.asarray(b)[cut:]])
        return jax.device_put(whole, a.sharding if a.committed else None)

    return jax.tree.map(join, first, second.result())


def _cut(lengths: Any, rows: int) -> int | None:
    """Returns where to divide the batch, or None if dividing is impossible or would not pay."""
    if isinstance(lengths, jax.core.Tracer) or np.ndim(lengths) == 0 or len(lengths) < 2:
        return None
    if jax.default_backend() != "cpu":
        return None
    keys = np.asarray(lengths, np.int64).reshape(len(lengths), -1).max(axis=1, initial=0)
    work = np.cumsum(keys + _START_COST * (keys > 0)) * (rows + _READ_COST)
    smaller = np.minimum(work, work[-1] - work)
    return int(smaller.argmax()) + 1 if 2 * smaller.max() >= _LEAST_WORK else None
