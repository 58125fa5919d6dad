"""How the paged table path reads a mask: as flat memory, whatever shape was declared."""

from collections.abc import Sequence
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from sim_npu.gate import Call
from sim_npu.kernels import Bits
from sim_npu.kernels.core.bits import rearrange, widen
from sim_npu.ops.attention.biases import NARROWEST, Bias, Biases, narrowed, packed
from sim_npu.ops.attention.mla.params import BLOCK_SIZE, MaskType
from sim_npu.ops.cache.tables import runs
from sim_npu.ops.define.values import is_nonzero
from sim_npu.tensor.buffer import bucket

NO_BIAS = Bias(0, np.zeros((0, 0), np.float32))

HIDES = -1000.0
"""A bias at or below this hides its key. The usual masks hold -10000."""


class PagedMask:
    """The mask of one launch. Ask only about the `live` sequences, which have keys and queries."""

    def __init__(
        self,
        kind: int | str,
        call: Call,
        keys: np.ndarray,
        queries: np.ndarray,
        live: Sequence[int],
    ) -> None:
        desc, self._call, self._live = call["mask"], call, live
        self._free = kind == MaskType.MASK_FREE
        self._keys, self._queries = keys.tolist(), queries.tolist()
        self._first = (np.cumsum(queries) - queries).tolist()
        self._slab = desc.shape[1] * desc.shape[2] if desc.rank == 3 else 0
        self.row_length = BLOCK_SIZE if self._free else max(self._keys)
        self.beyond = [b for b in live if self.reach(b) > desc.numel]
        """The sequences that read past its end. They count as having no bias."""

    @cached_property
    def _flat(self) -> np.ndarray:
        return self._call.array("mask").reshape(-1)

    @cached_property
    def _biases(self) -> list[Bias]:
        inside = set(self._live) - set(self.beyond)
        return [self._bias(b) if b in inside else NO_BIAS for b in range(len(self._keys))]

    def _pieces(self, b: int) -> list[tuple[int, int, int]]:
        """Runs of biased keys: the first key, how many, and where query 0's values start."""
        keys = self._keys[b]
        if not self._free:
            return [(0, keys, self._first[b] * self.row_length)]
        tail = (keys - 1) % BLOCK_SIZE + 1
        last, offset = keys - tail, b * self._slab + BLOCK_SIZE * (tail - 1)
        if last and tail < self._queries[b] - 1:
            return [(last - BLOCK_SIZE, BLOCK_SIZE, offset + BLOCK_SIZE**2), (last, tail, offset)]
        return [(last, tail, offset)]

    def reach(self, b: int) -> int:
        """How many leading elements of the mask sequence `b` needs."""
        rows = (self._queries[b] - 1) * self.row_length
        return max(offset + rows + count for _, count, offset in self._pieces(b))

    def bias(self, b: int) -> Bias:
        """The sequence's bias on the host, cut down to the keys where it is not zero."""
        return self._biases[b]

    def biases(self) -> Biases:
        """The whole batch's, where the mask lies."""
        return packed(self._biases, np.array(self._queries))

    def is_biased(self, b: int) -> bool:
        return bool(self.bias(b).values.size)

    def may_blind(self, b: int) -> bool:
        """False only if the sequence's `bias` leaves each of its queries a key."""
        return True

    def may_be_acausal(self, b: int) -> bool:
        """False only if the sequence's `bias` is the causal one."""
        return True

    def _bias(self, b: int) -> Bias:
        pieces, step = self._pieces(b), self._flat.itemsize
        values = np.hstack(
            [
                np.lib.stride_tricks.as_strided(
                    self._flat[offset:], (self._queries[b], count), (self.row_length * step, step)
                )
                for _, count, offset in pieces
            ]
        )
        # Comparing bits is far quicker than comparing half-precision values in NumPy.
        biased = np.flatnonzero((values.view(np.uint16) << 1).any(axis=0))
        if not biased.size:
            return NO_BIAS
        window = values[:, biased[0] : biased[-1] + 1]
        return Bias(pieces[0][0] + int(biased[0]), window.astype(np.float32))


class _CardMask(PagedMask):
    """A mask on a card. Only `bias` brings it to the host."""

    def biases(self) -> Biases:
        return narrowed(self._whole[0], np.array(self._queries))

    def is_biased(self, b: int) -> bool:
        return self._flags[b][0]

    def may_blind(self, b: int) -> bool:
        return self._flags[b][1]

    def may_be_acausal(self, b: int) -> bool:
        return self._flags[b][2]

    @cached_property
    def _whole(self) -> tuple[Biases, np.ndarray]:
        """The biases with their zeros, and how many keys each sequence's covers."""
        starts, split, lengths, early, late = table = np.zeros((5, len(self._keys)), np.int64)
        for b in set(self._live) - set(self.beyond):
            pieces = self._pieces(b)
            (start, count, offset), last = pieces[0], pieces[-1]
            table[:, b] = start, count, self._keys[b] - start, offset, last[2] - count
        owner, i = runs(np.array(self._queries))
        down = i * self.row_length * (lengths[owner] > 0)
        by_query = [early[owner] + down, late[owner] + down, split[owner], lengths[owner]]
        width = bucket(lengths.max(), NARROWEST, 2)
        rows = _gathered(self._call.bits("mask"), np.array(by_query, np.int32), width)
        return Biases(starts.astype(np.int32), rows), lengths

    @cached_property
    def _flags(self) -> list[list[bool]]:
        (starts, rows), lengths = self._whole
        owner, i = runs(queries := np.array(self._queries))
        own_key = (lengths - queries)[owner] + i
        by_query = np.array([lengths[owner], own_key, starts[owner]], np.int32)
        flags = np.zeros((len(queries), 3), bool)
        np.logical_or.at(flags, owner, np.asarray(_survey(rows, by_query)))
        return flags.tolist()


def paged_mask(
    kind: int | str, call: Call, keys: np.ndarray, queries: np.ndarray, live: Sequence[int]
) -> PagedMask:
    return (_CardMask if call.on_card else PagedMask)(kind, call, keys, queries, live)


@partial(jax.jit, static_argnums=2)
def _gathered(mask: Bits, by_query: jax.Array, width: int) -> jax.Array:
    """Column `j` of a row is element `early + j` before its `split`, and `late + j` from there."""
    (early, late, split, length), j = by_query[..., None], jnp.arange(width)
    at = jnp.where(j < split, early, late) + j
    values = widen(rearrange(mask, lambda x: jnp.take(x.reshape(-1), at, mode="clip")))
    return jnp.where(j < length, values, 0)


@jax.jit
def _survey(rows: jax.Array, by_query: jax.Array) -> jax.Array:
    """For each query, whether its row is not zero, hides every key, and is not the causal one."""
    (length, own_key, start), j = by_query[..., None], jnp.arange(rows.shape[1])
    used, outside = is_nonzero(rows), j >= length
    blind = (jnp.isneginf(rows) | outside) & (start == 0) & (length > 0)
    stray = jnp.where(j > own_key, ~(rows <= HIDES), used) & ~outside
    stray |= own_key < -1  # A key that should be hidden lies before the row.
    return jnp.stack([used.any(axis=1), blind.all(axis=1), stray.any(axis=1)], axis=1)
