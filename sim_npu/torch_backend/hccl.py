"""The `hccl` back end of `torch.distributed`, for groups of one rank.

With nobody to talk to, every collective is a copy on the current stream, or nothing at all.
"""

import dataclasses
import datetime
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import memory, private, queries
from sim_npu.torch_backend.refusals import HCCL_DEVICE, HCCL_SIZE, HCCL_STRIDED

Tensors = Sequence[torch.Tensor]


def _exchange(outputs: Tensors, inputs: Tensors) -> dist.Work:
    for output, source in zip(outputs, inputs, strict=True):
        if not (memory.on_npu(output) and memory.on_npu(source)):
            raise HCCL_DEVICE.error("Tensors must be NPU and dense")
        if not (output.is_contiguous() and source.is_contiguous()):
            raise HCCL_STRIDED.error("Tensors must be contiguous")
        if (output.dtype, output.numel()) != (source.dtype, source.numel()):
            raise HCCL_SIZE.error(
                f"With one rank the output must match the input, {source.dtype} "
                f"{list(source.shape)}; got {output.dtype} {list(output.shape)}"
            )
        if output is not source:
            output.detach().copy_(source.detach().view(output.shape))
    result: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    result.set_result(list(outputs))
    return private.finished_work(result)


class ProcessGroupHCCL(dist.ProcessGroup):
    @dataclasses.dataclass
    class Options:
        hccl_config: dict[str, int | str] = dataclasses.field(default_factory=dict)
        global_ranks_in_group: list[int] = dataclasses.field(default_factory=list)
        group_id: str = ""
        is_high_priority_stream: bool = False
        op_timeout: datetime.timedelta = datetime.timedelta(seconds=10)

    def __init__(self, store: Any, rank: int, size: int, options: Options | None = None) -> None:
        if size != 1:
            raise UnsupportedError(f"The hccl stand-in has one rank, and this group has {size}.")
        super().__init__(rank, size)
        self.options = options or self.Options()
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return "hccl"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("npu")]

    def _get_backend(self, device: torch.device) -> "ProcessGroupHCCL":
        return self

    supports_splitting = False

    def get_hccl_comm_name(self, rank: int, init_comm: bool = True) -> str:
        return str(self.options.hccl_config.get("group_name", f"group_name_{self._name}"))

    def barrier(self, *_: Any, **__: Any) -> dist.Work:
        queries.synchronize()
        return _exchange([], [])

    def allreduce(self, tensors: Tensors, *_: Any) -> dist.Work:
        return _exchange(tensors, tensors)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, *_: Any) -> dist.Work:
        return _exchange([output for (output,) in outputs], inputs)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], *_: Any) -> dist.Work:
        return _exchange(outputs, [source for (source,) in inputs])

    def alltoall(self, outputs: Tensors, inputs: Tensors, *_: Any) -> dist.Work:
        return _exchange(outputs, inputs)

    def alltoall_base(self, output: torch.Tensor, source: torch.Tensor, *_: Any) -> dist.Work:
        return _exchange([output], [source])

    broadcast = reduce = allreduce_coalesced = allreduce
    gather, reduce_scatter = allgather, scatter
    all_gather_single = reduce_scatter_single = all_to_all_single = alltoall_base
    _allgather_base = _reduce_scatter_base = alltoall_base
    all_gather_single_coalesced = reduce_scatter_single_coalesced = alltoall
    allgather_into_tensor_coalesced = reduce_scatter_tensor_coalesced = alltoall


def _create(group: Any, options: ProcessGroupHCCL.Options | None) -> ProcessGroupHCCL:
    return ProcessGroupHCCL(group.store, group.group_rank, group.group_size, options)


def register() -> None:
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
    vars(dist)["is_hccl_available"] = lambda: True
