"""How the paged table path reads a mask: as flat memory, whatever shape was declared."""

import numpy as np

from sim_npu.gate import Call
from sim_npu.ops.attention.mla.params import BLOCK_SIZE, MaskType
from sim_npu.ops.attention.paged import Bias

NO_BIAS = Bias(0, np.zeros((0, 0), np.float32))

HIDES = -1000.0
"""A bias at or below this hides its key. The usual masks hold -10000."""


class PagedMask:
    """The mask of one launch. Ask only about sequences that have both keys and queries."""

    def __init__(self, kind: int | str, call: Call, keys: np.ndarray, queries: np.ndarray) -> None:
        desc = call["mask"]
        self._flat = call.array("mask").reshape(-1)
        self._free = kind == MaskType.MASK_FREE
        self._keys, self._queries = keys.tolist(), queries.tolist()
        self._first = (np.cumsum(queries) - queries).tolist()
        self._slab = desc.shape[1] * desc.shape[2] if desc.rank == 3 else 0
        self.row_length = BLOCK_SIZE if self._free else max(self._keys)
        self.size = self._flat.size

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
        """The sequence's bias, cut down to the keys where it is not zero. It must be in reach."""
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
