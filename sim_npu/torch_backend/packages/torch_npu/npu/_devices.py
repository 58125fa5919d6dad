"""Which devices there are, and which is the current one."""

import os
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

from sim_npu.torch_backend import absent, backend
from torch_npu.npu._contexts import Reusable

_SOC_VERSIONS = {
    **{f"Ascend910B{name}": 220 + i for i, name in enumerate(("1", "2", "2C", "3", "4", "4-1"))},
    **{f"Ascend910_93{n}": 250 + i for i, n in enumerate((91, 92, 81, 82, 72, 62))},
    "Ascend910_9363": 256,
    "Ascend310P1": 200,
    "Ascend310P3": 202,
}

utilization = absent.function("torch.npu.utilization", "Read the load from a trace instead.")


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return True


def init() -> None:
    """Installing has made the devices."""


def _lazy_call(callable: Callable[[], object], **_: Any) -> None:
    """It would wait for the devices to be made."""
    callable()


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return backend.device().chip.has_bf16


def device_count() -> int:
    return len(backend.physical_ids())


def current_device() -> int:
    return backend.index_of(None)


def set_device(device: Any) -> None:
    backend.select(backend.named(device))


class device(Reusable):
    """Makes a device the current one. With `None` or a negative index it changes nothing."""

    def __init__(self, device: Any) -> None:
        stays = device is None or (isinstance(device, int) and device < 0)
        self.idx = -1 if stays else backend.index_of(backend.named(device))

    def _context(self) -> AbstractContextManager[None]:
        return nullcontext() if self.idx < 0 else backend.using(self.idx)


class device_of(device):
    """The device of a tensor or a storage, if that is an `npu`."""

    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == "npu" else None)


def can_device_access_peer(device: Any, peer_device: Any) -> bool:
    return backend.checked(backend.named(device)) != backend.checked(backend.named(peer_device))


def synchronize(device: Any = None) -> None:
    backend.device(backend.index_of(backend.named(device))).synchronize()


def get_device_name(device: Any = None) -> str:
    return backend.device(backend.named(device)).chip.name


def get_device_capability(device: Any = None) -> tuple[int, int] | None:
    """An NPU has none. For code that was written for CUDA, the environment may give one."""
    major, _, minor = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "").partition(".")
    return (int(major), int(minor)) if major.isdigit() and minor.isdigit() else None


def get_soc_version() -> int:
    return _SOC_VERSIONS.get(get_device_name(), -1)


def get_device_properties(device: Any = None) -> SimpleNamespace:
    chip = backend.device(backend.named(device)).chip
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
