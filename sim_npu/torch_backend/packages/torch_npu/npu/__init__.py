"""`torch.npu`: which devices there are, and the names of its modules."""

import os
import uuid
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from sim_npu._forks import is_bad_fork as _is_in_bad_fork
from sim_npu.torch_backend import absent, backend
from torch_npu.npu import amp
from torch_npu.npu._contexts import Reusable
from torch_npu.npu.graphs import (
    NPUGraph,
    graph,
    graph_pool_handle,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
    is_current_stream_capturing,
)
from torch_npu.npu.memory import (
    empty_cache,
    ipc_collect,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_stats,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
)
from torch_npu.npu.mstx import mstx
from torch_npu.npu.pools import MemPool, NPUPluggableAllocator, use_mem_pool
from torch_npu.npu.precision import conv, matmul, set_deterministic_level
from torch_npu.npu.random import (
    default_generators,
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_npu.npu.streams import (
    Event,
    ExternalEvent,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    set_stream,
    stream,
)
from torch_npu.npu.super_kernels import super_kernel_scope_begin, super_kernel_scope_end

_SOC_VERSIONS = {
    **{f"Ascend910B{name}": 220 + i for i, name in enumerate(("1", "2", "2C", "3", "4", "4-1"))},
    **{f"Ascend910_93{n}": 250 + i for i, n in enumerate((91, 92, 81, 82, 72, 62))},
    "Ascend910_9363": 256,
    "Ascend310P1": 200,
    "Ascend310P3": 202,
}


class _Config:
    """The options are the `Backend`'s, and so start afresh on a new device."""

    def __getattr__(self, name: str) -> Any:
        return getattr(backend.active.options, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(backend.active.options, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(backend.active.options, name)


class _Inductor:
    """Stands for each class that Inductor asks a device for, and refuses any use of it."""

    __call__ = absent.function("Inductor", 'On the npu, pass backend="aot_eager" to torch.compile.')

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self()


config = _Config()
Scheduling = PythonWrapperCodegen = CppWrapperCodegen = WrapperFxCodegen = _Inductor()


def set_option(options: dict[str, str]) -> None:
    """The other options steer a compiler that is not here."""
    if "ALLOW_INTERNAL_FORMAT" in options:
        config.allow_internal_format = options["ALLOW_INTERNAL_FORMAT"] == "enable"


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
    return backend.index_of(None)


def set_device(device: Any) -> None:
    backend.select(device)


class device(Reusable):
    """Makes a device the current one. With `None` or a negative index it changes nothing."""

    def __init__(self, device: Any) -> None:
        stays = device is None or (isinstance(device, int) and device < 0)
        self.idx = -1 if stays else backend.index_of(device)

    def _context(self) -> AbstractContextManager[None]:
        return nullcontext() if self.idx < 0 else backend.using(self.idx)


class device_of(device):
    """The device of a tensor or a storage, if that is an `npu`."""

    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == "npu" else None)


def can_device_access_peer(device: Any, peer_device: Any) -> bool:
    return backend.checked(device) != backend.checked(peer_device)


def synchronize(device: Any = None) -> None:
    backend.device(backend.index_of(device)).synchronize()


def get_device_name(device: Any = None) -> str:
    return backend.device(device).chip.name


def get_device_capability(device: Any = None) -> tuple[int, int] | None:
    """An NPU has none. For code that was written for CUDA, the environment may give one."""
    major, _, minor = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "").partition(".")
    return (int(major), int(minor)) if major.isdigit() and minor.isdigit() else None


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


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_autocast_enabled() -> bool:
    return torch.is_autocast_enabled("npu")


def set_autocast_enabled(enable: bool) -> None:
    torch.set_autocast_enabled("npu", enable)


def get_autocast_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("npu")


def set_autocast_dtype(dtype: torch.dtype) -> None:
    torch.set_autocast_dtype("npu", dtype)
