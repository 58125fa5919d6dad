"""What clients take from `torch_npu`'s compiled extension."""

from sim_npu.device.streams.queues import Group
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.tensors import memory
from torch_npu._C import _distributed_c10d

_NPUTaskGroupHandle = Group
_weak_ref_tensor = memory.weak_reference


def _npu_getOption(name: str) -> bytes | None:
    if name != "ALLOW_INTERNAL_FORMAT":
        return None
    return b"enable" if backend.active.options.allow_internal_format else b"disable"
