"""PyTorch's OpenMP threads, which spin for milliseconds after each piece of work."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from sim_npu.torch_backend.internals import private

MODEST = range(16 << 10, 16 << 20)
"""Bytes that PyTorch may share out, but that one thread moves before our Python has the next."""
_set_count = getattr(ctypes.PyDLL(private.LIBRARY_PATH), "omp_set_num_threads", lambda _: None)
"""Unlike `torch.set_num_threads`, it holds for this thread only, and empties no cache."""


def alone(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls it without waking them."""
    count = torch.get_num_threads()
    _set_count(1)
    try:
        return function(*args, **kwargs)
    finally:
        _set_count(count)
