"""Runs a large batch as several concurrent shares on a CPU.

XLA's CPU back end runs a program's loops one after another and divides each step among its
threads, which then spend much of their time waking each other. Programs that are dispatched from
different threads run side by side instead: 1.3 to 1.5 times as fast on two cores.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import jax
import numpy as np

__all__ = ["cores", "in_shares", "in_threads", "is_concrete", "spans"]

# Work is counted in query-key pairs. Reading a key costs about as much as 16 queries, and starting
# a sequence as much as 128 keys. A share of less than about 6 ms does not pay for its dispatch.
_READ_COST, _START_COST, _LEAST_WORK = 16, 128, 2**19
_MOST_SHARES = 8  # Each holds an output for the whole batch, or a copy of one head's keys.


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(task: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Runs `task` for each item, side by side, which XLA does not do for a program's loop."""
    device = jax.config.values["jax_default_device"]  # A setting of each thread, so hand it on.

    def run(item: Any) -> Any:
        with jax.default_device(device):
            return task(item)

    with ThreadPoolExecutor(min(cores(), _MOST_SHARES)) as threads:
        return list(threads.map(run, items))


def is_concrete(arguments: Any) -> bool:
    """Whether they are outside `jit`, `grad` and the like, and so may go to other threads."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments))


def spans(lengths: Any, rows: int) -> list[tuple[int, int]]:
    """Runs of keys for each core, if one sequence is too much of the batch to deal by sequence."""
    keys = np.asarray(lengths, np.int64).reshape(len(lengths) if np.ndim(lengths) else 1, -1)
    keys, count = keys.max(axis=1, initial=0), min(cores(), _MOST_SHARES)
    longest = int(keys.max(initial=0))
    count = min(count, longest * (rows + _READ_COST) // (4 * _LEAST_WORK))
    if count < 2 or 4 * longest < 3 * keys.sum() or jax.default_backend() != "cpu":
        return []
    edges = [longest * share // count // 512 * 512 for share in range(count)]
    return list(pairwise([*edges, longest]))


def in_shares(kernel: Callable[[Any], Any], lengths: Any, rows: int) -> Any:
    """Returns `kernel(lengths)`, bit for bit, from concurrent calls where that is faster.

    Each call sees the others' sequences as empty, so all use the program compiled for the whole
    batch. Results must have the batch first. `rows` is the number of queries per sequence.
    """
    owner = _deal(lengths, rows)
    if owner is None:
        return kernel(lengths)
    own = [owner == share for share in range(owner.max() + 1)]
    mine, *others = ((np.asarray(lengths).T * each).T for each in own)
    first = kernel(mine)  # Compiles if it must, then returns while the program runs.
    if isinstance(jax.tree.leaves(first)[0], jax.core.Tracer):  # The unused call is dropped.
        return kernel(lengths)
    device = jax.config.values["jax_default_device"]  # A setting of each thread, so hand it on.

    def run(share: np.ndarray) -> Any:
        with jax.default_device(device):
            return kernel(share)

    with ThreadPoolExecutor(len(others)) as threads:
        rest = list(threads.map(run, others))

    def join(head: jax.Array, *tail: jax.Array) -> jax.Array:  # In NumPy, which compiles nothing.
        whole = np.empty(head.shape, head.dtype)
        for part, each in zip((head, *tail), own, strict=True):
            whole[each] = np.asarray(part)[each]
        return jax.device_put(whole, head.sharding if head.committed else None)

    return jax.tree.map(join, first, *rest)


def _deal(lengths: Any, rows: int) -> np.ndarray | None:
    """Returns each sequence's share, or None if sharing is impossible or would not pay."""
    if isinstance(lengths, jax.core.Tracer) or np.ndim(lengths) == 0 or len(lengths) < 2:
        return None
    if jax.default_backend() != "cpu":
        return None
    keys = np.asarray(lengths, np.int64).reshape(len(lengths), -1).max(axis=1, initial=0)
    work = (keys + _START_COST * (keys > 0)) * (rows + _READ_COST)
    shares = min(cores(), _MOST_SHARES, 1 + (work.sum() - work.max()) // _LEAST_WORK)
    if shares < 2:
        return None
    owner, loads = np.zeros(len(work), int), [0] * shares
    for b in np.argsort(-work).tolist():  # The longest first, each to the lightest share.
        owner[b] = lightest = loads.index(min(loads))
        loads[lightest] += int(work[b])
    return owner
