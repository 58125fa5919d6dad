"""The `npu`'s device guard, through which PyTorch's C++ asks for and sets the current device."""

import ctypes
from typing import Any

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private, vtables

_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"


def look_up() -> tuple[int, Any]:
    """The address of the devices' guards, and the slots to override. Raises if a name is gone."""
    header = "c10/core/impl/DeviceGuardImplInterface.h"
    return vtables.variable(_GUARDS), vtables.slots([header], "getDevice", "deviceCount")


def register() -> None:
    """C++ asks a device's guard which is current, as for `.to("npu")`, and ours would say 0."""
    packed = ctypes.CFUNCTYPE(ctypes.c_uint16, ctypes.c_void_p)  # A `c10::Device` is two bytes.
    count = ctypes.CFUNCTYPE(ctypes.c_int8, ctypes.c_void_p)
    guards, slots = look_up()
    vtables.override(
        vtables.words(guards, private.DEVICE_TYPE + 1)[private.DEVICE_TYPE],
        slots,
        packed(lambda _: backend.current() << 8 | private.DEVICE_TYPE),
        count(lambda _: len(backend.physical_ids()) or 1),
    )
