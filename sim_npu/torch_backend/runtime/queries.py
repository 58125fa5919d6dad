"""The rest of `torch.npu`: which devices there are, and how much of their memory is in use."""

import uuid
from contextlib import AbstractContextManager
from gc import collect
from types import SimpleNamespace
from typing import Any

import torch

from sim_npu._forks import is_bad_fork
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.distributed import collective

_SOC_VERSIONS = {
    **{f"Ascend910B{name}": 220 + i for i, name in enumerate(("1", "2", "2C", "3", "4", "4-1"))},
    **{f"Ascend910_93{n}": 250 + i for i, n in enumerate((91, 92, 81, 82, 72, 62))},
    "Ascend910_9363": 256,
    "Ascend310P1": 200,
    "Ascend310P3": 202,
}
"""Only the ranges of A2 and A3 are known to us; the order within each is inferred."""

config = SimpleNamespace(allow_internal_format=False)


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return True


def init() -> None:
    pass


def is_bf16_supported() -> bool:
    return backend.device().chip.has_bf16


def device_count() -> int:
    return len(backend.physical_ids())


def current_device() -> int:
    return backend.current()


def set_device(device: Any) -> None:
    backend.select(device)


def device(device: Any) -> AbstractContextManager[None]:
    return backend.using(device)


def device_of(tensor: torch.Tensor) -> AbstractContextManager[None]:
    return backend.using(tensor.device if tensor.device.type == "npu" else None)


def can_device_access_peer(device: Any, peer_device: Any) -> bool:
    return backend.checked(device) != backend.checked(peer_device)


def synchronize(device: Any = None) -> None:
    collective.finish_all()
    backend.device(device).synchronize()


def get_device_name(device: Any = None) -> str:
    return backend.device(device).chip.name


def get_soc_version() -> int:
    return _SOC_VERSIONS.get(get_device_name(), -1)


def get_device_properties(device: Any = None) -> SimpleNamespace:
    chip = backend.device(device).chip
    return SimpleNamespace(
        name=chip.name,
        total_memory=chip.memory_bytes,
        cube_core_num=chip.cube_cores,
        vector_core_num=chip.vector_cores,
        uuid=uuid.uuid5(
            uuid.NAMESPACE_OID, f"sim-npu {backend.physical_ids()[backend.index_of(device)]}"
        ),
        L2_cache_size=chip.l2_mib << 20,
    )


def set_compile_mode(jit_compile: bool = False) -> None:
    """Operators are the same here in either mode."""


def empty_cache() -> None:
    """The allocator waits for every device before it frees anything."""
    synchronize()
    collect(0)  # Clients replace `gc.collect` during a capture.
    for index in range(device_count()):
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


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def _is_in_bad_fork() -> bool:
    return is_bad_fork()


reset_max_memory_allocated = reset_peak_memory_stats
