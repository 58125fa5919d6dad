"""How much of a device's memory is in use."""

from gc import collect
from typing import Any

import torch_npu
from sim_npu.torch_backend import absent, backend


def empty_cache() -> None:
    """The allocator waits for every device before it frees anything."""
    for index in list(backend.active.devices):
        torch_npu.npu.synchronize(index)
    collect(0)  # Clients replace `gc.collect` during a capture.
    for index in range(len(backend.physical_ids())):
        backend.device(index).memory.empty_cache()


def mem_get_info(device: Any = None) -> tuple[int, int]:
    memory = backend.device(device).memory
    return memory.capacity - memory.taken, memory.capacity


def memory_allocated(device: Any = None) -> int:
    return backend.device(device).memory.in_use


def max_memory_allocated(device: Any = None) -> int:
    return backend.device(device).memory.peak


def memory_reserved(device: Any = None) -> int:
    return backend.device(device).memory.reserved


def max_memory_reserved(device: Any = None) -> int:
    return backend.device(device).memory.peak_reserved


def memory_stats(device: Any = None) -> dict[str, int]:
    """Totals only."""
    memory = backend.device(device).memory
    used, reserved = (memory.in_use, memory.peak), (memory.reserved, memory.peak_reserved)
    return {
        f"{kind}_bytes.all.{when}": nbytes
        for kind, figures in (("allocated", used), ("active", used), ("reserved", reserved))
        for when, nbytes in zip(("current", "peak"), figures, strict=True)
    } | {"num_alloc_retries": memory.retries, "num_ooms": memory.refusals}


def reset_peak_memory_stats(device: Any = None) -> None:
    backend.device(device).memory.reset_peak()


reset_max_memory_allocated = reset_peak_memory_stats
NPUPluggableAllocator = absent.class_("torch.npu.memory.NPUPluggableAllocator")
