"""What `torch.distributed` asks of a process group written in Python, beside its collectives."""

import datetime
import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import absent, backend
from sim_npu.torch_backend.internals import private

_CPU, _NPU = torch.device("cpu"), "npu"
_enter_group = c10d._register_pg_in_world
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
_COLLECTIVES = (*OPERATORS, "recv_anysource", "allgather_coalesced")


def gloo(store: Any, rank: int, size: int, timeout: datetime.timedelta, host: str) -> Any:
    if not host:
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options = dist.ProcessGroupGloo._Options()
    options._timeout, options._devices = timeout, [dist.ProcessGroupGloo.create_device(host)]
    return dist.ProcessGroupGloo(store, rank, size, options)


class Group(dist.ProcessGroup):
    """It is its own back end for the npu, and may have Gloo beside it for the CPU."""

    supports_splitting = supports_coalescing = False
    _start_coalescing = absent.function("Coalescing the collectives of a device")
    _hosts: Any = None
    """An ordinary group of the same ranks, which takes the calls on CPU tensors."""
    _bound: torch.device | None = None
    """Its `device_id`. As `bound_device_id`, it would have a mesh split the group."""

    def __init_subclass__(cls) -> None:
        for name in _OLDER_NAMES.keys() & vars(cls).keys():
            setattr(cls, _OLDER_NAMES[name], vars(cls)[name])

    def __init__(self, store: Any, rank: int, size: int, name: str, timeout: Any) -> None:
        super().__init__(rank, size)
        self._name, self._description, self._store, self._timeout = name, "", store, timeout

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

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(_NPU), *([_CPU] if self._hosts else [])]

    def _get_backend(self, device: torch.device) -> Any:
        """For a device without one, PyTorch raises its own error, which clients catch."""
        others: Any = self._hosts or super()
        return self if device.type == _NPU else others._get_backend(device)

    def complete(self, back_ends: str, device: torch.device | None) -> None:
        """PyTorch drops a group's device and other back ends when one is written in Python."""
        self._bound = device or getattr(dist.group.WORLD, "_bound", None)
        others = {*back_ends.split(",")} - {"npu:hccl"}
        if others == {"cpu:gloo"}:
            self._add_gloo()
        elif others:
            raise UnsupportedError(
                f"A group of {back_ends!r} is not modelled. Only cpu:gloo goes with npu:hccl."
            )

    def _add_gloo(self) -> None:
        place = dist.PrefixStore("hosts/", self._store), self.rank(), self.size()
        self._hosts, kind = dist.ProcessGroup(*place), self.BackendType.GLOO
        self._hosts._set_default_backend(kind)
        self._hosts._register_backend(_CPU, kind, gloo(*place, self._timeout, ""))
        self.__dict__.update({name: functools.partial(self._route, name) for name in _COLLECTIVES})

    def _route(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """The first tensor chooses the back end. For a barrier, `device_id` or its options do."""
        if name == "barrier" and self._bound:
            with backend.using(self._bound):
                return type(self).barrier(self, *args, **kwargs)
        given = private.tree_leaves((args, kwargs))
        device = next((each.device for each in given if hasattr(each, "device")), None)
        if device and device.type == _NPU:
            return getattr(type(self), name)(self, *args, **kwargs)
        return getattr(self._hosts, name)(*args, **kwargs)

    def shutdown(self) -> None:
        if self._hosts:
            self.__dict__.pop("_hosts").shutdown()
            for name in _COLLECTIVES:
                delattr(self, name)


def _enter_with_every_back_end(group: Any, *args: Any, backend_config: str, **kwargs: Any) -> None:
    if isinstance(group, Group):
        group.complete(backend_config, sys._getframe(1).f_locals.get("device_id"))
    _enter_group(group, *args, backend_config=backend_config, **kwargs)


def register() -> None:
    c10d._register_pg_in_world = _enter_with_every_back_end


def works() -> bool:
    """Making a group would open sockets, so this only sees that PyTorch would call the hook."""
    code = c10d._new_process_group_helper.__code__
    called = "_register_pg_in_world" in code.co_names and "device_id" in code.co_varnames
    return called and c10d._register_pg_in_world is _enter_with_every_back_end
