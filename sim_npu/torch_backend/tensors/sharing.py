"""A storage that `multiprocessing` sends to another process, which then shares the memory."""

from typing import Any

import torch
from torch.multiprocessing import reductions

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors import memory


def send(storage: torch.UntypedStorage) -> Any:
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
