"""Pinned host memory. Only a copy to or from it is asynchronous, and can be captured.

PyTorch asks a device's hooks for the allocator of pinned memory, through a C++ method that hooks
written in Python cannot override. So that method is pointed at a function of PyTorch's own, which
returns its spare CPU allocator, and memory counts as pinned if it came from there.

The other ways change what has nothing to do with the device. Wrapping `torch.empty` changes its
identity. A Python kernel for `aten::empty` slows most CPU operators by 4 µs, and makes calling a
subclass of `torch.Tensor` fail.
"""

import contextlib
import ctypes
import functools
import gc
import re
import warnings
import weakref
from pathlib import Path
from typing import Any

import torch

from sim_npu.torch_backend import private

_HEADERS = Path(torch.__file__).parent / "include/ATen/detail"
_WORD = ctypes.sizeof(ctypes.c_void_p)
_STORAGE_WORDS = 10
"""A `c10::StorageImpl` is at least this long, and has its allocator within that."""

_found: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def _function(symbol: str) -> Any:
    """A C++ function of PyTorch's that takes nothing and returns an address."""
    function = ctypes.CDLL(private.LIBRARY_PATH)[symbol]
    function.restype = ctypes.c_void_p
    return function


def _words(address: int, count: int) -> Any:
    return (ctypes.c_size_t * count).from_address(address)


def _virtual_methods(header: str) -> list[str]:
    """Those that a header declares, in the order of their table, where a destructor has two."""
    text = re.sub(r"//.*", "", (_HEADERS / header).read_text())
    names = re.findall(r"\bvirtual\b[^(;]*?(~?\w+)\(", text)
    return [each for name in names for each in [name] * (2 if name[0] == "~" else 1)]


@functools.cache
def _provide_allocator() -> Any:
    """Gives the hooks a copy of their table of methods, with one replaced. The cache keeps it."""
    methods = _virtual_methods("AcceleratorHooksInterface.h")
    methods += _virtual_methods("PrivateUse1HooksInterface.h")
    spare = _function("_ZN3c1028GetDefaultMobileCPUAllocatorEv")
    hooks = _words(_function("_ZN2at6detail19getPrivateUse1HooksEv")(), 1)
    original = _words(hooks[0] - 2 * _WORD, 2 + len(methods))  # Two words of type come first.
    table = type(original)(*original)
    table[2 + methods.index("getPinnedMemoryAllocator")] = ctypes.cast(spare, ctypes.c_void_p).value
    hooks[0] = ctypes.addressof(table) + 2 * _WORD
    return table


@functools.cache
def _allocator_field() -> tuple[int, int]:
    """Which word of a storage is its allocator, and what that is for ordinary memory."""
    ordinary = _function("_ZN3c1015GetCPUAllocatorEv")()
    probe = torch.UntypedStorage(1, allocator=ordinary)
    return list(_words(private.storage_address(probe), _STORAGE_WORDS)).index(ordinary), ordinary


def _allocator(storage: torch.UntypedStorage) -> int:
    return _words(private.storage_address(storage), _STORAGE_WORDS)[_allocator_field()[0]]


@functools.cache
def _pinned_allocator() -> int:
    """Found by trying, and only when needed: beside a GPU, PyTorch starts CUDA and takes its."""
    with private.no_dispatch_modes(), private.no_function_modes():
        return _allocator(torch.empty(1, device="cpu", pin_memory=True).untyped_storage())


def is_pinned(storage: torch.UntypedStorage) -> bool:
    if storage.device.type != "cpu" or (allocator := _allocator(storage)) == 0:
        return False
    return allocator != _allocator_field()[1] and allocator == _pinned_allocator()


def storages(*, search: bool) -> list[torch.UntypedStorage]:
    """The pinned storages that searches have found. A search is slow: it visits every object."""
    if search:
        gc.unfreeze()  # Servers freeze what they have at start-up, which hides it.
        for each in gc.get_objects():
            if type(each) in (torch.Tensor, torch.nn.Parameter):
                with contextlib.suppress(RuntimeError):  # It has no storage.
                    if is_pinned(storage := each.untyped_storage()):
                        _found.add(storage)
    return list(_found)


@private.untraced
def _is_pinned_kernel(tensor: torch.Tensor, device: Any = None) -> bool:
    return is_pinned(tensor.untyped_storage())


def _fake_pin(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> torch.Tensor:
    """`torch.compile` has no rule for `pin_memory()`."""
    with mode:
        return args[0].new_empty_strided(args[0].shape, args[0].stride())


def register(library: torch.library.Library) -> None:
    try:
        _allocator_field()
        _provide_allocator()
    except (OSError, AttributeError, ValueError) as error:  # No such header, symbol or method.
        warnings.warn(f"sim-npu cannot pin memory with this PyTorch: {error}", stacklevel=1)
    else:
        library.impl("is_pinned", _is_pinned_kernel, "CPU")
        mode = private.FakeTensorMode
        torch.library.register_torch_dispatch("aten::_pin_memory", mode, _fake_pin, lib=library)
