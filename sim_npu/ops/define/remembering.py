"""Every layer of a model brings the same indices, so what follows from them is remembered."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from sim_npu import _shortcuts

MOST_COMPARED = 1 << 18
"""Bytes of indices. More cost as much to compare as to check."""
_KEPT = 8
_F = TypeVar("_F", bound=Callable[..., Any])


def by_values(function: _F) -> _F:
    """Remembers the last few results of `function(array, *hashables)`, which must not change."""

    @functools.lru_cache(_KEPT)
    def on_bytes(data: bytes, dtype: np.dtype, shape: tuple[int, ...], *rest: Any) -> Any:
        return function(np.ndarray(shape, dtype, data), *rest)

    @functools.wraps(function)
    def remembering(array: np.ndarray, *rest: Any) -> Any:
        if array.nbytes > MOST_COMPARED or not _shortcuts.remembered:
            return function(array, *rest)
        return on_bytes(array.tobytes(), array.dtype, array.shape, *rest)

    return cast(_F, remembering)
