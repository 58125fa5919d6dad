"""What `torch.distributed` asks of a process group written in Python, beside its collectives."""

import datetime
from typing import Any, Self

import torch
import torch.distributed as dist

_OLDER_NAMES = {
    "all_gather_single": "_allgather_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "all_to_all_single": "alltoall_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}
"""PyTorch's group still has these, and clients call them."""
OPERATORS = {
    **{name: name for name in ("send", "barrier")},
    **{name: f"{name}_" for name in ("allreduce", "allreduce_coalesced", "reduce", "broadcast")},
    **{name: f"{name}_" for name in ("reduce_scatter", "allgather", "gather", "scatter")},
    **{name: f"{name}_" for name in ("alltoall", "recv")},
    **{name: f"{older}_" for newer, older in _OLDER_NAMES.items() for name in (newer, older)},
}
"""For each method, the operator that a group in C++ would call, and a profile would list."""


def gloo(store: Any, rank: int, size: int, timeout: datetime.timedelta, host: str) -> Any:
    if not host:
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options = dist.ProcessGroupGloo._Options()
    options._timeout, options._devices = timeout, [dist.ProcessGroupGloo.create_device(host)]
    return dist.ProcessGroupGloo(store, rank, size, options)


class Group(dist.ProcessGroup):
    """It is its own back end."""

    supports_splitting = supports_coalescing = False
    _device_types = property(lambda _: [torch.device("npu")])

    def __init_subclass__(cls) -> None:
        for name in _OLDER_NAMES.keys() & vars(cls).keys():
            setattr(cls, _OLDER_NAMES[name], vars(cls)[name])

    def __init__(self, store: Any, rank: int, size: int, name: str) -> None:
        super().__init__(rank, size)
        self._name, self._description, self._store = name, "", store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    def _get_backend(self, device: torch.device) -> Self:
        return self
