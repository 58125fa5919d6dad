"""Runs a large batch as several concurrent shares on a CPU.

XLA's CPU back end runs a program's loops one after another and divides each step among its
threads, which then spend much of their time waking each other. Programs that are dispatched from
different threads run side by side instead: 1.3 to 1.5 times as fast on two cores.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from jax import lax

from .bits import aligned_empty
from .platforms import on_card
from .programs import jit
from .threads import in_threads, is_eager, thread_count

# Work is counted in query-key pairs. Reading a key costs about as much as 16 queries, and starting
# a sequence as much as 128 keys. A share of less than about 3 ms does not pay for its dispatch.
_READ_COST, _START_COST, _LEAST_WORK = 16, 128, 2**18


def _longest(lengths: Any) -> np.ndarray:
    """Each sequence's keys, or none at all if the work cannot go to other threads."""
    if not is_eager() or on_card() or not np.ndim(lengths):
        return np.zeros(0, np.int64)
    keys = np.asarray(lengths, np.int64)
    return keys.max(axis=tuple(range(1, keys.ndim)), initial=0)


def spans(lengths: Any, rows: int) -> list[tuple[int, int]]:
    """Runs of keys for each core, if one sequence is too much of the batch to deal by sequence."""
    keys = _longest(lengths)
    longest = int(keys.max(initial=0))
    count = longest * (rows + _READ_COST) // (8 * _LEAST_WORK)
    if count < 2 or 4 * longest < 3 * keys.sum() or (count := min(count, thread_count())) < 2:
        return []
    edges = [longest * share // count // 512 * 512 for share in range(count)]
    return list(pairwise([*edges, longest]))


def joined_on_host(owner: np.ndarray, parts: list[Any]) -> Any:
    """Takes each sequence's results from the part that is its `owner`. It compiles nothing."""

    def join(*each: jax.Array) -> np.ndarray:
        whole, arrays = aligned_empty(each[0].shape, each[0].dtype), [*map(np.asarray, each)]
        for b, share in enumerate(owner.tolist()):
            whole[b] = arrays[share][b]
        return whole

    return jax.tree.map(join, *parts)


def joined_on_device(owner: np.ndarray, parts: list[Any]) -> Any:
    """The same as JAX arrays, in a half to a third of the time that moving those back takes."""
    # With as many parts as threads, one program serves any number of shares.
    return _select(owner, parts + parts[-1:] * (thread_count() - len(parts)))


@jit
def _select(owner: jax.Array, parts: list[Any]) -> Any:
    def select(*each: jax.Array) -> jax.Array:
        return lax.select_n(lax.broadcast_in_dim(owner, each[0].shape, [0]), *each)

    return jax.tree.map(select, *parts)


def in_shares(
    kernel: Callable[[Any], Any],
    lengths: Any,
    rows: int,
    join: Callable[[np.ndarray, list[Any]], Any] = joined_on_host,
) -> Any:
    """Returns `kernel(lengths)`, bit for bit, from concurrent calls where that is faster.

    Each call sees the others' sequences as empty, so all use the program compiled for the whole
    batch. Results must have the batch first. `rows` is the number of queries per sequence.
    """
    owner = _deal(_longest(lengths), rows)
    if owner is None:
        return kernel(lengths)
    given = np.asarray(lengths)
    parts = in_threads(
        lambda share: jax.block_until_ready(kernel((given.T * (owner == share)).T)),
        range(owner.max() + 1),
    )
    return join(owner, parts)


def _deal(keys: np.ndarray, rows: int) -> np.ndarray | None:
    """Returns each sequence's share, or None if sharing would not pay."""
    if len(keys) < 2:
        return None
    work = (keys + _START_COST * (keys > 0)) * (rows + _READ_COST)
    shares = min(thread_count(), 1 + (work.sum() - work.max()) // _LEAST_WORK)
    if shares < 2:
        return None
    owner, loads = np.zeros(len(work), np.int32), [0] * shares
    for b in np.argsort(-work).tolist():  # The longest first, each to the lightest share.
        owner[b] = lightest = loads.index(min(loads))
        loads[lightest] += int(work[b])
    return owner
