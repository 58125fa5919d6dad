"""What a device written in Python cannot give PyTorch through the dispatcher.

Pinned memory needs an allocator written in C++, so here it is a label on ordinary memory. The
label matters: only a copy to or from pinned memory is asynchronous, and can be captured.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from sim_npu.torch_backend import memory, state

FACTORIES = (
    *("arange", "empty", "empty_like", "empty_strided", "eye", "full", "full_like", "linspace"),
    *("ones", "ones_like", "rand", "rand_like", "randint", "randn", "randn_like", "randperm"),
    *("tensor", "zeros", "zeros_like"),
)
FACTORY_METHODS = ("new_empty", "new_full", "new_ones", "new_zeros")


def _label(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device.type != "cpu":
        raise RuntimeError(f"Only dense CPU tensors can be pinned, got one on {tensor.device}.")
    tensor.untyped_storage().pinned = True
    return tensor


def _is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
    return getattr(tensor.untyped_storage(), "pinned", False)


def _pin_memory(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    return tensor if _is_pinned(tensor) else _label(tensor.clone())


def _pinning(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def create(*args: Any, pin_memory: bool | None = False, **kwargs: Any) -> Any:
        tensor = factory(*args, **kwargs)
        return _label(tensor) if pin_memory else tensor

    return create


def _moving(to: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch would pin the result of a non-blocking copy to the host."""

    @functools.wraps(to)
    def move(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if memory.on_npu(tensor) and (kwargs.get("non_blocking") or any(a is True for a in args)):
            args = tuple(False if arg is True else arg for arg in args[:3]) + args[3:]
            kwargs = kwargs | {"non_blocking": False} if "non_blocking" in kwargs else kwargs
        return to(tensor, *args, **kwargs)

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


def apply() -> None:
    for owner, names in ((torch, FACTORIES), (torch.Tensor, FACTORY_METHODS)):
        for name in names:
            setattr(owner, name, _pinning(getattr(owner, name)))
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = _pin_memory, _is_pinned
    torch.UntypedStorage.__new__ = staticmethod(_allocating(torch._C.StorageBase.__new__))
    torch.Tensor.to = _moving(torch.Tensor.to)
    torch.Tensor.__deepcopy__ = _deep_copying(torch.Tensor.__deepcopy__)
    torch.Tensor.record_stream = lambda tensor, stream: None  # A queued task holds its memory.
    torch.accelerator.synchronize = lambda device=None: state.device().synchronize()
