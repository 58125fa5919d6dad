"""What a device written in Python cannot give PyTorch through the dispatcher.

Pinned memory needs an allocator written in C++, so here it is a label on ordinary memory. The
label matters: only a copy to or from pinned memory is asynchronous, and can be captured.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.jit._builtins import _register_builtin
from torch.utils._device import _device_constructors

from sim_npu.torch_backend import memory, queries

FACTORIES = (
    *("arange", "empty", "empty_like", "empty_strided", "eye", "full", "full_like", "linspace"),
    *("ones", "ones_like", "rand", "rand_like", "randint", "randint_like", "randn"),
    *("randn_like", "randperm", "tensor", "zeros", "zeros_like"),
)
FACTORY_METHODS = ("new_empty", "new_full", "new_ones", "new_zeros")
_ACCELERATOR_QUERIES = (
    *("synchronize", "empty_cache", "memory_stats", "reset_peak_memory_stats"),
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
)
PINNED: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def _label(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device.type != "cpu":
        raise RuntimeError(f"Only dense CPU tensors can be pinned, got one on {tensor.device}.")
    PINNED.add(tensor.untyped_storage())
    return tensor


def _is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
    return tensor.untyped_storage() in PINNED


def _pin_memory(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    return tensor if _is_pinned(tensor) else _label(tensor.clone())


def _pinning(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def create(*args: Any, pin_memory: bool | None = False, **kwargs: Any) -> Any:
        tensor = factory(*args, **kwargs)
        return _label(tensor) if pin_memory else tensor

    return create


def _moving(to: Callable[..., Any]) -> Callable[..., Any]:
    """A non-blocking copy to the host lands in pinned memory, which PyTorch cannot allocate."""

    @functools.wraps(to)
    def move(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (kwargs.get("non_blocking") or any(arg is True for arg in args)):
            return to(tensor, *args, **kwargs)
        if not memory.on_npu(tensor):
            return to(tensor, *args, **kwargs)
        flags = [arg for arg in args if isinstance(arg, bool)]  # non_blocking, then copy.
        options = {name: value for name, value in kwargs.items() if name != "copy"}
        where = args[: len(args) - len(flags)]
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*where, *flags[:1], **options)
        if not non_blocking or device is None or device.type != "cpu":
            return to(tensor, *args, **kwargs)
        host = torch.empty_like(tensor, dtype=dtype, device="cpu", memory_format=layout)
        return _label(host).copy_(tensor, non_blocking=True)

    return move


def _deep_copying(deepcopy: Callable[..., Any]) -> Callable[..., Any]:
    """The original copies the storage's attributes too, and with them the allocation."""

    def duplicate(tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
        if not memory.on_npu(tensor) or not tensor.is_leaf:
            return deepcopy(tensor, memo)
        twin = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        memory.allocation(twin).format = memory.allocation(tensor).format
        twin.grad, twin.__dict__ = copy.deepcopy((tensor.grad, tensor.__dict__), memo)
        return twin

    return duplicate


def _allocating(new: Callable[..., Any]) -> Callable[..., Any]:
    """A bare storage, as `torch.load` makes, would go to the allocator that we lack."""

    def create(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is None:
            return new(cls, *args, **kwargs)
        if torch.device(device).type != "npu":
            return new(cls, *args, device=device, **kwargs)
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    return create


def _distinct(query: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` fails if `torch.accelerator` and `torch.npu` share a function."""
    return lambda *args, **kwargs: query(*args, **kwargs)


def wrap_factory(name: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replaces `torch.<name>`, which parts of PyTorch recognise by its identity."""
    _device_constructors()  # `with torch.device(...)` sees the originals, and caches this list.
    wrapper = wrap(getattr(torch, name))
    wrapper.__module__, wrapper.__qualname__ = "torch", name  # For pickle.
    _register_builtin(wrapper, f"aten::{name}")  # For TorchScript.
    setattr(torch, name, wrapper)


def apply() -> None:
    for name in FACTORIES:
        wrap_factory(name, _pinning)
    for name in FACTORY_METHODS:
        setattr(torch.Tensor, name, _pinning(getattr(torch.Tensor, name)))
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = _pin_memory, _is_pinned
    torch.UntypedStorage.__new__ = staticmethod(_allocating(torch._C.StorageBase.__new__))
    torch.Tensor.to = _moving(torch.Tensor.to)
    torch.Tensor.__deepcopy__ = _deep_copying(torch.Tensor.__deepcopy__)
    torch.Tensor.record_stream = lambda tensor, stream: None  # A queued task holds its memory.
    for name in _ACCELERATOR_QUERIES:
        setattr(torch.accelerator, name, _distinct(getattr(queries, name)))
