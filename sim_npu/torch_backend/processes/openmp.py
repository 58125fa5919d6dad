"""Keeps PyTorch's own operators working in a forked child.

They run on the CPU here, where GNU OpenMP would wait for threads that the child does not have.
"""

import ctypes
import functools
import os

import torch

from sim_npu.torch_backend.internals import private

_SOFT_PAUSE = 1


@functools.cache
def survive_forks() -> None:
    """Lets the threads go before a fork. Each process starts new ones when it needs them."""
    if not hasattr(os, "register_at_fork"):
        return
    if pause := getattr(ctypes.CDLL(private.LIBRARY_PATH), "omp_pause_resource_all", None):
        os.register_at_fork(before=lambda: pause(_SOFT_PAUSE))
    else:
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
