"""What is replaced for `torch.UntypedStorage`, which has no dispatcher behind it."""

import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any

import torch
from torch.multiprocessing import reductions

from sim_npu.torch_backend.internals import private


def register(resize: Callable[..., Any]) -> None:
    """`resize` resizes a storage of the device's."""
    plain_clone, plain_resize = torch.UntypedStorage.clone, torch.UntypedStorage.resize_

    def create(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        """A bare storage, as `torch.load` makes, would go to the allocator that we lack."""
        if device is None:
            return private.new_storage(cls, *args, **kwargs)
        if torch.device(device).type != "npu":
            return private.new_storage(cls, *args, device=device, **kwargs)
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    def clone(storage: torch.UntypedStorage) -> Any:
        """`copy.deepcopy` of a tensor clones its storage, and must keep the tag of an NZ weight."""
        twin = plain_clone(storage)
        if hasattr(storage, "allocation"):
            twin.allocation.format = storage.allocation.format
        return twin

    def resize_(storage: torch.UntypedStorage, nbytes: int) -> Any:
        if storage.device.type != "npu" or nbytes < 0:
            return plain_resize(storage, nbytes)
        return storage if nbytes == storage.nbytes() else resize(storage, nbytes)

    torch.UntypedStorage.__new__ = staticmethod(create)
    torch.UntypedStorage.clone, torch.UntypedStorage.resize_ = clone, resize_


def register_sharing(handles: ModuleType, reduce_npu_tensor: Callable[..., Any]) -> None:
    """Has storages and tensors of the device's go to other processes as `handles`."""
    plain = reductions.reduce_tensor

    @functools.wraps(plain)
    def reduce_tensor(tensor: torch.Tensor) -> Any:
        ours = tensor.device.type == "npu" and tensor.layout == torch.strided
        refused = tensor.requires_grad and not tensor.is_leaf
        return (reduce_npu_tensor if ours and not (refused or tensor.is_nested) else plain)(tensor)

    reductions.reduce_tensor = reduce_tensor
    for kind in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, reduce_tensor)
    ForkingPickler.register(torch.UntypedStorage, handles.reduce_storage)
    torch.UntypedStorage._share_npu_ = lambda storage: tuple(handles.share(storage))
    torch.UntypedStorage._new_shared_npu = staticmethod(handles.attach)
