"""Which keys the lists of blocks lead to."""

from collections.abc import Iterator

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call
from sim_npu.kernels.attention.listed import Listed
from sim_npu.ops.attention.listed.batch import Batch
from sim_npu.ops.attention.listed.launch import LONG
from sim_npu.ops.attention.listed.pool import Pool
from sim_npu.ops.cache.tables import ranks_within
from sim_npu.ops.define.poison import check_indices

BLOCK = 128
BLOCKS, COUNTS = "sparseBlockIdx", "sparseBlockCount"

BAD_CHOICE = Check(
    "block-sparse.choice",
    "error",
    "A count of blocks is negative or longer than its list, or a block that it counts is negative.",
    "Count the blocks that each token has chosen, and put those first.",
)


class Chosen:
    """A choice is that of one token for one key head. Arrays list them token by token."""

    def __init__(self, call: Call, batch: Batch) -> None:
        self.call, self.batch, self.key_heads = call, batch, call.dim(COUNTS, 0)
        self.pools = [Pool(call, slot, "blockTable") for slot in ("k", "v")]
        self.token, self.head = np.divmod(
            np.arange(len(batch.row) * self.key_heads), self.key_heads
        )
        self.row = batch.row[self.token]
        self.counts, self.blocks = (call.array(x)[self.head, self.row] for x in (COUNTS, BLOCKS))
        self.used = np.arange(self.blocks.shape[1]) < self.counts[:, None]
        self.starts = self.blocks.astype(np.int64) * BLOCK
        self.seen = (batch.position[self.token, None] + 1 - self.starts).clip(0, BLOCK) * self.used
        """How many keys of each listed block are not in the token's future."""

    def check(self) -> Iterator[Hazard]:
        call, most = self.call, self.blocks.shape[1]
        for slot, values, used, wrong, wanted in (
            (COUNTS, self.counts, True, (self.counts < 0) | (self.counts > most), f"0 to {most}"),
            (BLOCKS, self.blocks, self.used, (self.blocks < 0) & self.used, "a block"),
        ):
            read = np.zeros(call[slot].shape, bool)
            read[self.head, self.row] = used
            yield from check_indices(call, slot, read.ravel())
            for choice, *at in np.argwhere(wrong)[:1].tolist():
                place = [int(self.head[choice]), int(self.row[choice]), *at]
                problem = f"expected {wanted} at {place}, got {values[choice, *at]}"
                yield BAD_CHOICE.found(call, f"{call.label(slot)}: {problem}")
        owners, positions = self._keys()
        for pool in self.pools:
            yield from pool.check(owners, positions)

    def _keys(self) -> tuple[np.ndarray, np.ndarray]:
        """The request and position of each key that any token sees."""
        choice, at = np.nonzero(self.seen)
        owners, starts = self.batch.owner[self.token[choice]], self.starts[choice, at]
        distinct, same = np.unique(owners << 32 | starts, return_inverse=True)
        seen = np.zeros_like(distinct)
        np.maximum.at(seen, same, self.seen[choice, at])
        keys = distinct.repeat(seen) + ranks_within(seen)
        return keys >> 32, keys & 0xFFFFFFFF

    def listed(self, choices: np.ndarray) -> Listed:
        """For groups of one choice."""
        seen, starts = self.seen[choices[:, 0]], self.starts[choices[:, 0]]
        stop = seen.sum(axis=1, keepdims=True)
        positions = np.zeros((len(choices), stop.max()), np.int64)
        runs = starts.ravel().repeat(seen.ravel()) + ranks_within(seen.ravel())
        positions[np.arange(stop.max()) < stop] = runs
        slots = self.pools[0].slots(self.batch.owner[self.token[choices]], positions)
        copy = self.pools[0].step != self.pools[1].step
        (keys, rows), (values, _) = (pool.operand(slots, copy=copy) for pool in self.pools)
        rows = rows * self.key_heads + self.head[choices]
        return Listed(keys, values, rows, 0 * stop, stop, LONG)
