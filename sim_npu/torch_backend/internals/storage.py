"""What is replaced for `torch.UntypedStorage`, which has no dispatcher behind it."""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from sim_npu.torch_backend.internals import private


def _allocating(new: Callable[..., Any]) -> Callable[..., Any]:
    """A bare storage, as `torch.load` makes, would go to the allocator that we lack."""

    def create(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is None:
            return new(cls, *args, **kwargs)
        if torch.device(device).type != "npu":
            return new(cls, *args, device=device, **kwargs)
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    return create


def _keeping_format(clone: Callable[..., Any]) -> Callable[..., Any]:
    """`copy.deepcopy` of a tensor clones its storage, and must keep the tag of an NZ weight."""

    def duplicate(storage: torch.UntypedStorage) -> Any:
        twin = clone(storage)
        if hasattr(storage, "allocation"):
            twin.allocation.format = storage.allocation.format
        return twin

    return duplicate


def _resizing(resize: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    def resize_(storage: torch.UntypedStorage, nbytes: int) -> Any:
        if storage.device.type != "npu" or nbytes < 0:
            return resize(storage, nbytes)
        return storage if nbytes == storage.nbytes() else ours(storage, nbytes)

    return resize_


def register(resize: Callable[..., Any], send: Callable[..., Any]) -> None:
    """`resize` resizes a storage of the device's, and `send` pickles any for another process."""
    torch.UntypedStorage.__new__ = staticmethod(_allocating(private.new_storage))
    torch.UntypedStorage.clone = _keeping_format(torch.UntypedStorage.clone)
    torch.UntypedStorage.resize_ = _resizing(torch.UntypedStorage.resize_, resize)
    ForkingPickler.register(torch.UntypedStorage, send)
