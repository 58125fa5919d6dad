"""What is replaced for `torch.UntypedStorage`, which has no dispatcher behind it."""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors import memory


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


def _resizing(resize: Callable[..., Any]) -> Callable[..., Any]:
    def resize_(storage: torch.UntypedStorage, nbytes: int) -> Any:
        if storage.device.type != "npu" or nbytes < 0:
            return resize(storage, nbytes)
        return storage if nbytes == storage.nbytes() else memory.resize_storage(storage, nbytes)

    return resize_


def _send(storage: torch.UntypedStorage) -> Any:
    """To another process, which then shares the memory."""
    if storage.device.type != "npu":
        return reductions.reduce_storage(storage)
    format = storage.allocation.format
    if storage.nbytes() and not storage.allocation.host.is_shared():
        with backend.using(storage.device):
            shared = private.new_shared_storage(storage.nbytes()).copy_(storage)
            memory.exchange(storage, memory.adopt_storage(shared))
        storage.allocation.format = format
    return _receive, (storage.allocation.host, storage.device.index, format)


def _receive(host: torch.UntypedStorage, device: int, format: Any) -> torch.UntypedStorage:
    with backend.using(device):
        storage = memory.adopt_storage(host)
    storage.allocation.format = format
    return storage


def apply() -> None:
    torch.UntypedStorage.__new__ = staticmethod(_allocating(private.new_storage))
    torch.UntypedStorage.clone = _keeping_format(torch.UntypedStorage.clone)
    torch.UntypedStorage.resize_ = _resizing(torch.UntypedStorage.resize_)
    ForkingPickler.register(torch.UntypedStorage, _send)
