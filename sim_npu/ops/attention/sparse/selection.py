"""Which positions a list of sparse indices really selects, and what the device loses of it."""

from collections.abc import Iterator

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


class Selection:
    """For the queries `own`, among those that requests own. Arrays are `[queries, entries]`."""

    def __init__(self, requests: Requests, own: slice, block: int) -> None:
        self.call, self.block = requests.call, block
        self.rows, self.reach = requests.rows[own], requests.visible[own, None]
        lists = self.call.array("sparseIndices")
        self.entries = entries = lists.reshape(-1, lists.shape[-1])[self.rows].astype(np.int64)
        self.read = np.arange(entries.shape[1]) * block < self.reach
        self.visible = (entries >= 0) & (entries * block < self.reach)
        self.ended = np.maximum.accumulate(entries < 0, axis=1)

    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """Each selected position's query, counted within `own`, and the position."""
        query, entry = np.nonzero(self.visible & self.read & ~self.ended)
        spread = self.entries[query, entry, None] * self.block + np.arange(self.block)
        seen = spread < self.reach[query]
        return np.broadcast_to(query[:, None], seen.shape)[seen], spread[seen]

    def check(self) -> Iterator[Hazard]:
        label = self.call.label("sparseIndices")
        for check, lost in ((AFTER_END, self.read & self.ended), (UNREAD, ~self.read)):
            if len(wrong := np.argwhere(lost & self.visible)):
                at, entry = wrong[0]
                problem = (
                    f"entry {entry} of row {self.rows[at]} is "
                    f"{self.entries[at, entry]}, and the row sees {self.reach[at, 0]} positions"
                )
                yield check.found(self.call, f"{label}: {problem}")
