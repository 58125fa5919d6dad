"""Runs the kernel on a few groups of tokens at a time, so that any batch compiles few programs."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from sim_npu.kernels import Bits
from sim_npu.kernels.attention.listed import Listed, attend_listed
from sim_npu.kernels.core.bits import aligned_empty, from_bits
from sim_npu.kernels.core.programs import make_room
from sim_npu.kernels.core.threads import in_threads, thread_count
from sim_npu.ops.define.indexing import in_steps, put, take
from sim_npu.ops.define.rows import as_operand, to_numpy
from sim_npu.tensor.buffer import Data, bucket

LONG = (512, 128)
"""The tiles for a list of any length."""
_QUERIES, _MOST_GROUPS = 512, 32
"""What one call of the kernel takes: heads of all its tokens together, and groups."""
_LISTED_AT_ONCE = 256

Lister = Callable[[np.ndarray], Listed]
"""What these `[groups, tokens]` read of one pool."""


def attend(
    q: Data,
    rows: np.ndarray,
    groups: Sequence[np.ndarray],
    listers: Sequence[Lister],
    sinks: Data,
    scale: float,
) -> tuple[Data, Data]:
    """The output and log-sum-exp of each token, whose query is its one of the rising `rows` of `q`.

    `q` is `[all rows, heads, width]`. Between them, the arrays of `groups` name every token.
    """
    if not isinstance(q, np.ndarray):
        return _attend_on_card(q, rows, groups, listers, sinks, scale)
    bits, heads = as_operand(q).array, q.shape[1]
    out = aligned_empty((len(rows), *q.shape[1:]), q.dtype)
    lse = np.empty((len(rows), heads), np.float32)

    def run(tokens: np.ndarray) -> None:
        size = min(-(-_QUERIES // (tokens.shape[1] * heads)), _MOST_GROUPS)
        step = min(size, -(-len(tokens) // thread_count()))
        parts = [_padded(lister(tokens), len(tokens) + size) for lister in listers]
        if all(_is_one_step(part, len(tokens)) for part in parts):
            parts = [replace(part, tiles=()) for part in parts]
        make_room(attend_listed, parts[0].keys.shape)

        def call(first: int) -> None:
            some = tokens[first : first + step]
            own = Bits(_queries(bits, rows[some], size), q.dtype)
            lists = [_among(part, slice(first, first + size)) for part in parts]
            results = attend_listed(own, lists, sinks, np.float32(scale), len(some))
            out[some], lse[some] = (to_numpy(each)[: len(some)] for each in results)

        in_threads(call, range(0, len(tokens), step))

    for tokens in groups:
        for first in range(0, len(tokens), _LISTED_AT_ONCE):
            run(tokens[first : first + _LISTED_AT_ONCE])
    return out, lse


def _attend_on_card(
    q: Data,
    rows: np.ndarray,
    groups: Sequence[np.ndarray],
    listers: Sequence[Lister],
    sinks: Data,
    scale: float,
) -> tuple[Data, Data]:
    """All groups that are listed at once run side by side."""
    count = len(rows)
    out = jnp.zeros((count, *q.shape[1:]), q.dtype)
    lse = jnp.zeros((count, q.shape[1]), jnp.float32)
    for tokens in groups:
        for at in in_steps(tokens, _LISTED_AT_ONCE, count):
            parts = [_padded(lister(at[at[:, 0] < count]), len(at)) for lister in listers]
            make_room(attend_listed, parts[0].keys.shape)
            own = as_operand(take(q, rows.take(at, mode="clip")))
            result, sums = attend_listed(own, parts, sinks, np.float32(scale), None)
            out, lse = put(out, at, from_bits(result)), put(lse, at, sums)
    return out, lse


def _queries(q: np.ndarray, rows: np.ndarray, size: int) -> np.ndarray:
    """These rising `[groups, tokens]` of `q`, among `size` groups. Neighbours are not copied."""
    shape, first = (size, rows.shape[1], *q.shape[1:]), rows[0, 0]
    if len(rows) == size and rows[-1, -1] + 1 == first + rows.size:
        return q[first : first + rows.size].reshape(shape)
    own = aligned_empty(shape, q.dtype)
    q.take(rows, 0, own[: len(rows)], "clip")
    return own


def _padded(part: Listed, size: int) -> Listed:
    def pad(indices: np.ndarray, width: int) -> np.ndarray:
        whole = np.zeros((size, width), np.int32)
        whole[: len(indices), : indices.shape[1]] = indices
        return whole

    rows = pad(part.rows, bucket(part.rows.shape[1], part.tiles[0]))
    first, stop = (pad(each, each.shape[1]) for each in (part.first, part.stop))
    return Listed(part.keys, part.values, rows, first, stop, part.tiles)


def _is_one_step(part: Listed, groups: int) -> bool:
    """Whether the kernel's loops would take each list in one tile. It is faster without them."""
    width, shortest = part.rows.shape[1], part.stop[:groups, -1].min()
    return bool(width == part.tiles[0] and shortest > width - part.tiles[-1])


def _among(part: Listed, own: slice) -> Listed:
    return Listed(
        part.keys, part.values, part.rows[own], part.first[own], part.stop[own], part.tiles
    )
