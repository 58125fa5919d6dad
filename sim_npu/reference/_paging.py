"""Block tables, written out again so that the references depend on nothing they check."""

from collections.abc import Sequence

import numpy as np

from sim_npu.reference._numbers import Floats, wide


def paged_rows(cache: np.ndarray, pages: np.ndarray, positions: Sequence[int]) -> Floats:
    """The rows at these positions of a request that has `pages` of a cache `[P, S, ...]`."""
    block, row = np.divmod(np.array(positions, int), cache.shape[1])
    return wide(cache[pages[block], row])
