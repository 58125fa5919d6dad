"""Which positions a list of sparse indices really selects, and what the device loses of it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.ops.attention.sparse.requests import Requests

AFTER_END = Check(
    "sparse-attention.after-end",
    "error",
    "A visible index follows a -1. The device may or may not use it.",
    "Move every -1 to the end of the list.",
)
UNREAD = Check(
    "sparse-attention.unread-index",
    "warning",
    "A visible index lies past the entries that are read, which are as many as the row can see.",
    "Move the visible indices to the front of the list.",
)


class Selection(NamedTuple):
    """For the queries `own`, among those that requests own."""

    own: slice
    entries: np.ndarray
    """`[queries, K]`, and the same for the next three."""
    visible: np.ndarray
    read: np.ndarray
    ended: np.ndarray
    block: int
    reach: np.ndarray

    @classmethod
    def of(cls, requests: Requests, own: slice, block: int) -> "Selection":
        lists, reach = requests.call.array("sparseIndices"), requests.visible[own, None]
        entries = lists.reshape(-1, lists.shape[-1])[requests.rows[own]].astype(np.int64)
        read = np.arange(entries.shape[1]) * block < reach
        visible = (entries >= 0) & (entries * block < reach)
        ended = np.maximum.accumulate(entries < 0, axis=1)
        return cls(own, entries, visible, read, ended, block, reach)

    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """Each selected position's query, counted within `own`, and the position."""
        query, entry = np.nonzero(self.visible & self.read & ~self.ended)
        spread = self.entries[query, entry, None] * self.block + np.arange(self.block)
        seen = spread < self.reach[query]
        return np.broadcast_to(query[:, None], seen.shape)[seen], spread[seen]

    def check(self, requests: Requests) -> Iterator[Hazard]:
        label = requests.call.label("sparseIndices")
        for check, lost in ((AFTER_END, self.read & self.ended), (UNREAD, ~self.read)):
            if len(wrong := np.argwhere(lost & self.visible)):
                at, entry = wrong[0]
                problem = (
                    f"entry {entry} of row {requests.rows[self.own][at]} is "
                    f"{self.entries[at, entry]}, and the row sees {self.reach[at, 0]} positions"
                )
                yield check.found(requests.call, f"{label}: {problem}")
