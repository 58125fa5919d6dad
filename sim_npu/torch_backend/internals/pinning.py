"""Pinned host memory. Only a copy to or from it is asynchronous, and can be captured.

PyTorch asks a device's hooks for the allocator of pinned memory, through a C++ method that hooks
written in Python cannot override. So that method is pointed at a function of PyTorch's own, which
returns its spare CPU allocator, and memory counts as pinned if it came from there.

The other ways change what has nothing to do with the device. Wrapping `torch.empty` changes its
identity. A Python kernel for `aten::empty` slows most CPU operators by 4 µs, and makes calling a
subclass of `torch.Tensor` fail.
"""

import contextlib
import functools
import gc
import weakref
from typing import Any

import torch

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private, vtables


class _Found(backend.State):
    def __init__(self) -> None:
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def look_up() -> tuple[Any, Any, Any]:
    """What gives the hooks, the slot to override, and what to put there. Raises if one is gone."""
    _allocator_field()
    headers = [f"ATen/detail/{name}HooksInterface.h" for name in ("Accelerator", "PrivateUse1")]
    return (
        vtables.function("_ZN2at6detail19getPrivateUse1HooksEv"),
        vtables.slots(headers, "getPinnedMemoryAllocator"),
        vtables.function("_ZN3c1028GetDefaultMobileCPUAllocatorEv"),
    )


def _fields(storage: torch.UntypedStorage) -> Any:
    """The start of its `c10::StorageImpl`, which holds its allocator."""
    return vtables.words(private.storage_address(storage), 10)


@functools.cache
def _allocator_field() -> tuple[int, int]:
    """Which word of a storage is its allocator, and what that is for ordinary memory."""
    ordinary = vtables.function("_ZN3c1015GetCPUAllocatorEv")()
    probe = torch.UntypedStorage(1, allocator=ordinary)
    return list(_fields(probe)).index(ordinary), ordinary


def _allocator(storage: torch.UntypedStorage) -> int:
    return _fields(storage)[_allocator_field()[0]]


@functools.cache
def _pinned_allocator() -> int:
    """Found by trying, and only when needed: beside a GPU, PyTorch starts CUDA and takes its."""
    with private.no_dispatch_modes(), private.no_function_modes():
        return _allocator(torch.empty(1, device="cpu", pin_memory=True).untyped_storage())


def is_pinned(storage: torch.UntypedStorage) -> bool:
    if storage.device.type != "cpu" or (allocator := _allocator(storage)) == 0:
        return False
    return allocator != _allocator_field()[1] and allocator == _pinned_allocator()


def owns_memory(storage: torch.UntypedStorage) -> bool:
    """Whether PyTorch allocated its bytes, and so frees them with it."""
    return _allocator(storage) != 0


def every_object() -> list[Any]:
    """Servers freeze what they have at start-up, which hides it."""
    if not gc.get_freeze_count():
        return gc.get_objects()
    gc.collect()  # Garbage that was frozen below would never be freed.
    gc.unfreeze()
    try:
        return gc.get_objects()
    finally:
        gc.freeze()


def storages(*, search: bool) -> list[torch.UntypedStorage]:
    """The pinned storages that searches have found. A search is slow: it visits every object."""
    found = backend.state(_Found).storages
    for each in every_object() if search else ():
        if type(each) in (torch.Tensor, torch.nn.Parameter):
            with contextlib.suppress(RuntimeError):  # It has no storage.
                if is_pinned(storage := each.untyped_storage()):
                    found.add(storage)
    return list(found)


@private.untraced
def _is_pinned_kernel(tensor: torch.Tensor, device: Any = None) -> bool:
    return is_pinned(tensor.untyped_storage())


def _fake_pin(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> torch.Tensor:
    """`torch.compile` has no rule for `pin_memory()`."""
    with mode:
        return args[0].new_empty_strided(args[0].shape, args[0].stride())


def register(library: torch.library.Library) -> None:
    hooks, slots, allocator = look_up()
    vtables.override(hooks(), slots, allocator)
    library.impl("is_pinned", _is_pinned_kernel, "CPU")
    mode = private.FakeTensorMode
    torch.library.register_torch_dispatch("aten::_pin_memory", mode, _fake_pin, lib=library)
