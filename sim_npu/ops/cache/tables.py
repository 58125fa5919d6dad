"""Block tables: which of a paged cache's blocks hold each sequence."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.kernels.core.bits import aligned_empty
from sim_npu.ops.cache.slots import UNWRITTEN_SLOT, WRONG_LAYOUT, check_caches
from sim_npu.ops.define.poison import POISONED_INDEX, check_indices, more
from sim_npu.ops.define.remembering import by_values
from sim_npu.ops.define.values import Shapes, read
from sim_npu.tensor import Tensor, TensorDesc
from sim_npu.tensor.borrowed import BorrowedBuffer
from sim_npu.tensor.buffer import bucket
from sim_npu.tensor.spaced import SpacedBuffer

BLOCK_ID = Check(
    "paged.block-id",
    "error",
    "A block table entry that is in use lies outside the cache.",
    "Fill the table's first ceil(length / block size) entries with allocated blocks.",
)
TABLE_WIDTH = Check(
    "paged.table-width",
    "error",
    "A sequence is longer than its block table can address.",
    "Widen the block table, or correct the length.",
)


@by_values
def _is_inside(entries: np.ndarray, lengths: tuple[int, ...], blocks: int, size: int) -> bool:
    used = entries[np.arange(entries.shape[1]) * size < np.array(lengths)[:, None]]
    return bool(((used >= 0) & (used < blocks)).all())


def _is_sound(table: np.ndarray, lengths: tuple[int, ...], blocks: int, size: int) -> bool:
    most = -(-max(lengths, default=0) // size)
    fits = len(lengths) == len(table) and 0 < most <= table.shape[1]
    return fits and _is_inside(table[:, :most], lengths, blocks, size)


def check_table(
    call: Call,
    slot: str,
    table: np.ndarray,
    lengths: np.ndarray,
    blocks: int,
    block_size: int,
    *,
    first: np.ndarray | None = None,
) -> Iterator[Hazard]:
    """Finds sequences whose `lengths` tokens are not all inside the table and the cache.

    They begin at the table's column `first`, or 0. Earlier entries are not in use.
    """
    is_plain = first is None and not call.buffer(slot).shadow.may_hold
    if is_plain and _is_sound(table, tuple(lengths.tolist()), blocks, block_size):
        return
    pages, width = -(-lengths // block_size), table.shape[1]
    if first is not None:
        pages = np.where(pages > 0, first + pages, 0)
    if (long := (pages > width).nonzero()[0]).size:
        b = long[0]
        start = "" if first is None else f" from position {first[b] * block_size}"
        problem = (
            f"{call.label(slot)}: sequence {b} has length {lengths[b]}{start}, but {width} blocks "
            f"of {block_size} hold {width * block_size} tokens{more(long.size)}"
        )
        yield TABLE_WIDTH.found(call, problem, long)
    used = np.arange(width) < pages[:, None]
    if first is not None:
        used &= np.arange(width) >= first[:, None]
    if table.shape == call[slot].shape:
        for hazard in check_indices(call, slot, used):
            used[list(hazard.spoils or ())] = False
            yield hazard
    stray = ((table < 0) | (table >= blocks)) & used
    if np.count_nonzero(stray):
        b, position = np.argwhere(stray)[0]
        sequences = np.flatnonzero(stray.any(axis=1))
        problem = (
            f"{call.label(slot)}: sequence {b} has block id {table[b, position]} at position "
            f"{position}, but the cache has blocks 0 to {blocks - 1}{more(sequences.size)}"
        )
        yield BLOCK_ID.found(call, problem, sequences)


@dataclass(frozen=True)
class BlockTable:
    """The values of a table `[sequences, entries]`, as `T(..., values=BlockTable(...))`.

    `cache` names an input `[blocks, block size, ...]`, and `lengths` one that counts each
    sequence's tokens. Entries beyond those that the tokens need may hold anything.
    """

    cache: str
    lengths: str
    checks = (TABLE_WIDTH, BLOCK_ID, POISONED_INDEX, UNWRITTEN_SLOT, WRONG_LAYOUT)

    def bounds(self, sizes: Sizes, shapes: Shapes) -> Sequence[float]:
        return 0, shapes[self.cache][0] - 1

    def sanitize(self, call: Call, slot: str, sizes: Sizes) -> Iterator[Hazard]:
        table, lengths = call.array(slot), read(call, self.lengths).astype(np.int64)
        found = list(check_table(call, slot, table, lengths, *call[self.cache].shape[:2]))
        yield from found or check_caches(call, (self.cache,), table, lengths, nz=False)


def compacted(call: Call, caches: Sequence[str], slot: str, pages: np.ndarray) -> Call:
    """For kernels, which need adjacent blocks. It is `call` if no cache is spaced.

    Where each gap is a whole number of blocks, those count as blocks too. Otherwise the blocks in
    use are copied: the first `pages` entries of each row of the table `slot`.
    """
    caches = [name for name in caches if name in call]
    buffers = [call.buffer(name) for name in caches]
    steps = {each.step if isinstance(each, SpacedBuffer) else 1 for each in buffers}
    if steps == {1}:
        return call
    if len(steps) == 1 and (step := steps.pop()):
        return _with_gaps(call, caches, slot, step)
    table = call.array(slot).copy()
    used = np.arange(table.shape[1]) < np.pad(pages, (0, len(table)))[: len(table), None]
    blocks, table[used] = np.unique(table[used], return_inverse=True)
    arrays, pools = {slot: table}, {}
    for name in caches:
        buffer, desc = call.buffer(name), call[name]
        if (key := (buffer.root, buffer.offset)) not in pools:
            pool = aligned_empty((bucket(len(blocks), 16), *desc.shape[1:]), desc.dtype.numpy)
            rows = buffer.read_rows(blocks, pool[0].size, pool.dtype)
            pool.reshape(len(pool), -1)[: len(blocks)] = rows
            pools[key] = pool
        arrays[name] = pools[key]
    memory = {id(x): BorrowedBuffer.of(x, buffers[0].jax_device) for x in arrays.values()}
    descs = {name: replace(call[name], shape=x.shape) for name, x in arrays.items()}
    return call.replacing({n: Tensor(descs[n], memory[id(x)]) for n, x in arrays.items()})


def _with_gaps(call: Call, caches: Sequence[str], slot: str, step: int) -> Call:
    table = call.array(slot) * step
    tensors = {slot: Tensor(call[slot], BorrowedBuffer.of(table))}
    for name in caches:
        buffer: Any = call.buffer(name)
        tensors[name] = Tensor(stretched(call[name], step), buffer.span)
    return call.replacing(tensors)


@functools.lru_cache(64)
def stretched(desc: TensorDesc, step: int) -> TensorDesc:
    """Of a cache whose blocks lie `step` apart, with the gaps counted as blocks."""
    return replace(desc, shape=((desc.shape[0] - 1) * step + 1, *desc.shape[1:]))


def runs(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths, end to end: each element's run, and its place in that."""
    return np.arange(len(lengths)).repeat(lengths), ranks_within(lengths)


def ranks_within(counts: np.ndarray) -> np.ndarray:
    """For items laid out owner by owner, each one's position within its owner."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
