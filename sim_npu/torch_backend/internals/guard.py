"""The `npu`'s device guard, through which PyTorch's C++ asks for and sets the current device.

Whatever C++ calls while it unwinds must not be Python: a hook's exception is still pending then,
and a call would lose it or abort the process. So C++ cannot be given the setting of the device or
the stream, which it undoes in destructors. `backward` works both out instead.
"""

import ctypes
from typing import Any

import torch

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import backward, private, vtables

_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"
_METHODS = "getDevice", "deviceCount", "exchangeStream"
_TYPE = torch._C._autograd.DeviceType.PrivateUse1
_LEAST_COUNT = 8
"""Autograd makes a thread for each device once, and `install` may add devices after that."""


class Guard(torch._C._acc.DeviceGuard):
    def __init__(self) -> None:
        super().__init__()
        self.engine = backward.install()

    @private.untraced
    def type_(self) -> Any:
        """The one method that Python can override. Each step of a backward pass begins with it."""
        if self.engine.running:
            self.engine.begin_step()
        return _TYPE


def look_up() -> tuple[int, Any]:
    """The address of the devices' guards, and the slots to override. Raises if a name is gone."""
    header = "c10/core/impl/DeviceGuardImplInterface.h"
    return vtables.variable(_GUARDS), vtables.slots([header], *_METHODS)


def _current_device(_: int) -> int:
    (thread := backend.active.thread).was_asked = True
    return thread.index << 8 | private.DEVICE_TYPE


def register() -> None:
    """PyTorch's guard for a device in Python says that there is one, and that it is current."""
    packed = ctypes.CFUNCTYPE(ctypes.c_uint16, ctypes.c_void_p)  # A `c10::Device` is two bytes.
    count = ctypes.CFUNCTYPE(ctypes.c_int8, ctypes.c_void_p)
    address, (length, places) = look_up()
    guards = vtables.words(address, private.DEVICE_TYPE + 1)
    cpu_methods = vtables.words(vtables.words(guards[0], 1)[0], length)
    vtables.override(
        guards[private.DEVICE_TYPE],
        (length, places),
        packed(private.untraced(_current_device)),
        count(private.untraced(lambda _: max(len(backend.physical_ids()), _LEAST_COUNT))),
        cpu_methods[places[-1]],  # It does nothing, like the device's, but without `type_`.
    )


def works() -> bool:
    """Whether autograd starts its passes through our engine, and C++ asks our guard.

    It runs no backward pass, after which a forked child could run none.
    """
    engine, asked = torch.autograd.Variable._execution_engine, []
    engine.running, engine.begin_step = [None], lambda: asked.append(True)
    try:
        private.empty_tensor(torch.int8, torch.device("npu", 0))[None]
    finally:
        engine.running = []
        del engine.begin_step
    names = private.run_backward.__code__.co_names
    return bool(asked) and {"_execution_engine", "run_backward"} <= set(names)
