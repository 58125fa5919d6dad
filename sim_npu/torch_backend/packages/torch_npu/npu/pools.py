"""Memory pools that a program makes, and the allocator that it may put behind one."""

import contextlib
import itertools
import os
import weakref
from collections.abc import Iterator
from typing import Any

from sim_npu._forks import use_device
from sim_npu.device.memory.segments import Mapped, Plugged, UserPool
from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.tensors.allocators import PLUGGED


class _Pools(backend.State):
    lasting = True

    def __init__(self) -> None:
        self.numbers = itertools.count(1)
        self.plugged: set[tuple[int, int]] = set()
        """The ids of those with an allocator."""


class NPUPluggableAllocator:
    """Only vLLM-Ascend's. Its path is `None` here, since no such library has been loaded."""

    def __init__(self, path_to_so_file: Any, alloc_fn_name: str, free_fn_name: str) -> None:
        path = path_to_so_file
        is_known = path is None or os.path.basename(path).startswith("vllm_ascend_C")
        if not is_known or (alloc_fn_name, free_fn_name) != ("my_malloc", "my_free"):
            raise UnsupportedError(
                f"torch.npu.memory.NPUPluggableAllocator: {alloc_fn_name} and {free_fn_name} of "
                f"{path} are not modelled, only my_malloc and my_free of vllm_ascend_C."
            )
        self._allocator = PLUGGED

    def allocator(self) -> Plugged:
        return self._allocator


def _drop(parts: dict[Any, UserPool]) -> None:
    for each in parts.values():
        each.is_dropped = True


def described(segment: Mapped) -> dict[str, Any]:
    device, nbytes, address, _ = segment.handle
    used, state = (nbytes, "active_allocated") if segment.is_live else (0, "inactive")
    return {
        "device": device,
        "address": address,
        "total_size": nbytes,
        **dict.fromkeys(("allocated_size", "active_size", "requested_size"), used),
        "blocks": [{"address": address, "size": nbytes, "requested_size": used, "state": state}],
    }


class MemPool:
    """It keeps the memory of its dead tensors from other work, for as long as it is alive.

    `no_split` changes nothing, since no segment is ever split.
    """

    def __init__(
        self, allocator: Plugged | None = None, use_on_oom: bool = False, no_split: bool = False
    ) -> None:
        if not isinstance(allocator, Plugged | None):
            raise TypeError(
                f"MemPool takes an NPUPluggableAllocator's allocator(), or None, got {allocator!r}."
            )
        state = backend.state(_Pools)
        self.id, self.allocator = (next(state.numbers), 0), allocator
        self._use_on_oom, self._users = use_on_oom, 1
        self._parts: dict[Any, UserPool] = {}
        """By the memory of their device."""
        if allocator:
            state.plugged.add(self.id)
        weakref.finalize(self, _drop, self._parts).atexit = False

    def use_count(self) -> int:
        """One for the pool itself, and one for each context that is open."""
        return self._users

    def snapshot(self, include_traces: bool = True) -> list[dict[str, Any]]:
        """Its segments on all devices. No traces are kept."""
        segments = (x for part in [*self._parts.values()] for x in part.segments.copy().values())
        listed = (described(x) | {"segment_pool_id": self.id} for x in segments)
        return sorted(listed, key=lambda each: each["address"])


def check_capture(pool: Any) -> None:
    """For the id of the pool from which a capture is to take its memory."""
    if pool in backend.state(_Pools).plugged:
        raise UnsupportedError(
            "torch.npu.MemPool: a graph's memory in a pool with a pluggable allocator is not "
            "modelled. Let the graph have a pool of its own."
        )


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: Any = None) -> Iterator[None]:
    """This thread's new tensors on that device join the pool, but for those of a capture."""
    if not isinstance(pool, MemPool):
        raise TypeError(f"use_mem_pool takes a MemPool, got {pool!r}.")
    use_device()
    memory = backend.device(index := backend.checked(backend.named(device))).memory
    if backend.stream(index).recording:
        check_capture(pool.id)
    part = UserPool(index, pool.allocator, use_on_oom=pool._use_on_oom)
    pool._users += 1
    try:
        with memory.user_pools.routed_to(pool._parts.setdefault(memory, part)):
            yield
    finally:
        pool._users -= 1
