"""How much of a device's memory is in use."""

from gc import collect
from typing import Any

import torch_npu
from sim_npu._units import format_bytes
from sim_npu.device.memory.accounts import Memory
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import pinning
from sim_npu.torch_backend.tensors.memory import new_storage
from torch_npu.npu import streams
from torch_npu.npu._figures import Figures
from torch_npu.npu._snapshots import memory_snapshot as memory_snapshot
from torch_npu.npu.pools import MemPool as MemPool
from torch_npu.npu.pools import NPUPluggableAllocator as NPUPluggableAllocator
from torch_npu.npu.pools import use_mem_pool as use_mem_pool


class _Raw(backend.State):
    def __init__(self) -> None:
        self.storages: dict[int, Any] = {}
        """What the program holds only by its address."""


def _of(device: Any) -> Memory:
    return backend.device(backend.named(device)).memory


def get_allocator_backend() -> str:
    return "native"


def caching_allocator_alloc(size: int, device: Any = None, stream: Any = None) -> int:
    """The address of uninitialised memory. `stream` is a stream, or its `npu_stream`."""
    if not isinstance(size, int) or size < 0:
        raise ValueError(f"caching_allocator_alloc: expected a count of bytes, got {size!r}.")
    with backend.using(backend.named(device)):
        if isinstance(stream, int) and stream in backend.stream().current.by_id:
            stream = streams.Stream(stream_id=stream)
        if not isinstance(stream, streams.Stream | None):
            raise TypeError(f"caching_allocator_alloc: expected a stream, got {stream!r}.")
        with streams.stream(stream):
            storage = new_storage(size)
    if size:
        backend.state(_Raw).storages[storage.data_ptr()] = storage
    return storage.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if mem_ptr and backend.state(_Raw).storages.pop(mem_ptr, None) is None:
        raise RuntimeError(
            f"invalid device pointer: {mem_ptr:#x}. Delete each address from "
            "caching_allocator_alloc once."
        )


def empty_cache() -> None:
    """The allocator waits for every device before it frees anything."""
    for index in list(backend.active.devices):
        torch_npu.npu.synchronize(index)
    collect(0)  # Clients replace `gc.collect` during a capture.
    for index in range(len(backend.physical_ids())):
        backend.device(index).memory.empty_cache()


def ipc_collect() -> None:
    """Memory that was shared is freed as soon as its last user drops it, so none is left."""


def mem_get_info(device: Any = None) -> tuple[int, int]:
    memory = _of(backend.index_of(None) if device is None else device)
    return memory.capacity - memory.taken, memory.capacity


def memory_allocated(device: Any = None) -> int:
    return _of(device).in_use


def max_memory_allocated(device: Any = None) -> int:
    return _of(device).peak


def memory_reserved(device: Any = None) -> int:
    return _of(device).reserved


def max_memory_reserved(device: Any = None) -> int:
    return _of(device).peak_reserved


def memory_stats(device: Any = None) -> Figures:
    """Totals only."""
    memory = _of(device)
    used, reserved = (memory.in_use, memory.peak), (memory.reserved, memory.peak_reserved)
    totals = {
        f"{kind}_bytes.all.{when}": nbytes
        for kind, figures in (("allocated", used), ("active", used), ("reserved", reserved))
        for when, nbytes in zip(("current", "peak"), figures, strict=True)
    }
    counts = {"num_alloc_retries": memory.retries, "num_ooms": memory.refusals}
    return Figures("memory_stats", totals | counts)


def memory_stats_as_nested_dict(device: Any = None) -> Figures:
    return memory_stats(device).nested()


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    """`memory_stats` for a reader. Having only totals, it is always abbreviated."""
    lines = [
        f"{name}: {format_bytes(value) if '_bytes' in name else value}"
        for name, value in memory_stats(device).items()
    ]
    return "\n".join([f"Memory of npu:{backend.index_of(device)}", *lines, ""])


def set_per_process_memory_fraction(fraction: float, device: Any = None) -> None:
    """The allocator is out of memory once it would reserve more than this part of the total."""
    if not isinstance(fraction, float):
        raise TypeError(f"The fraction must be a float, got {fraction!r}.")
    if not 0 <= fraction <= 1:
        raise ValueError(f"The fraction must lie between 0 and 1, got {fraction}.")
    memory = _of(device)
    memory.allowed = int(fraction * memory.capacity)


def reset_accumulated_memory_stats(device: Any = None) -> None:
    memory = _of(device)
    memory.retries = memory.refusals = 0


def reset_peak_memory_stats(device: Any = None) -> None:
    _of(device).reset_peak()


def host_memory_stats() -> Figures:
    """The pinned tensors that are alive, each rounded up to a power of two. No history is kept."""
    sizes = [size for each in pinning.storages(search=True) if (size := each.nbytes())]
    rounded = sum(1 << (size - 1).bit_length() for size in sizes)
    now = {"active_requests.current": len(sizes), "active_bytes.current": rounded}
    return Figures("host_memory_stats", now)


def host_memory_stats_as_nested_dict() -> Figures:
    return host_memory_stats().nested()


def host_empty_cache() -> None:
    """Pinned memory is not cached here."""


def reset_peak_host_memory_stats() -> None:
    """`host_memory_stats` has no history to forget."""


reset_accumulated_host_memory_stats = reset_peak_host_memory_stats
memory_cached, max_memory_cached = memory_reserved, max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats
