"""Bounding the programs that a kernel keeps, one for each size of pool that it has met."""

import collections
from typing import Any

_MOST_SIZES = 24
_sizes: dict[Any, set[tuple[int, ...]]] = collections.defaultdict(set)


def make_room(jitted: Any, shape: tuple[int, ...]) -> None:
    """Drops its programs if this is one size too many. Those in use are then made again."""
    if shape not in (known := _sizes[jitted]):
        if len(known) >= _MOST_SIZES:
            known.clear()
            jitted.clear_cache()
        known.add(shape)
