"""The process group. Its methods are those that `torch.distributed` calls, by their C++ names."""

import dataclasses
import datetime
import warnings
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from sim_npu._config import hccl_buffer_bytes
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls.wrapping import check_strides
from sim_npu.torch_backend.distributed import checks, collective, operands
from sim_npu.torch_backend.distributed.communicator import Communicator
from sim_npu.torch_backend.distributed.link import Link, time_limit
from sim_npu.torch_backend.internals import groups
from sim_npu.verdict.journal import name_rank

Tensors = Sequence[torch.Tensor]
Lists = Sequence[Tensors]

_CONFIG = {"group_name": str, "hccl_buffer_size": int}


class _Groups(backend.State):
    lasting = True

    def __init__(self) -> None:
        self.named: weakref.WeakValueDictionary[str, Communicator] = weakref.WeakValueDictionary()


def communicator(name: str) -> Communicator:
    if (comm := backend.state(_Groups).named.get(name)) is None:
        raise checks.NO_GROUP.error(f"No group has the name {name!r}")
    return comm


class ProcessGroupHCCL(groups.Group):
    @dataclasses.dataclass
    class Options:
        hccl_config: dict[str, int | str] = dataclasses.field(default_factory=dict)
        global_ranks_in_group: list[int] = dataclasses.field(default_factory=list)
        group_id: str = ""
        is_high_priority_stream: bool = False
        op_timeout: datetime.timedelta = datetime.timedelta(seconds=10)

    def __init__(
        self, store: Any, rank: int, size: int, options: Options | None = None, given: Any = None
    ) -> None:
        """`given` is what `torch.distributed` knows of the group."""
        options = options or self.Options()
        known, config, link = given or options, options.hccl_config, None
        timeout = given and given.timeout
        super().__init__(store, rank, size, known.group_id, timeout)
        self.options = options
        for key, value in config.items():
            if not isinstance(value, _CONFIG.get(key, int | str)):
                raise checks.CONFIG.error(f"hccl_config[{key!r}] cannot be {value!r}")
        buffer_bytes = int(config.get("hccl_buffer_size", 0)) << 20 or hccl_buffer_bytes()
        if size > 1:
            ranks = list(known.global_ranks_in_group or range(size))
            name_rank(ranks[rank])
            link = Link(store, rank, ranks, f"{self._name}{ranks}", time_limit(timeout))
        self.comm = Communicator(rank, size, link, buffer_bytes)

    def getBackendName(self) -> str:
        return "hccl"

    def get_hccl_comm_name(self, rank: int, init_comm: bool = True) -> str:
        if init_comm:
            self.comm.prepare()
        name = f"{self.options.hccl_config.get('group_name', 'group_name')}_{self._name}"
        backend.state(_Groups).named[name] = self.comm
        return name if self.comm.is_prepared else ""

    def shutdown(self) -> None:
        super().shutdown()
        self.comm.release()
        if self.comm.link:
            collective.close(self.comm.link)

    abort = shutdown

    def _root(self, call: str, options: Any) -> int:
        if not 0 <= (root := options.rootRank) < self.size():
            raise checks.ROOT.error(f"{call}: expected a root below {self.size()}, got {root}")
        return root

    # Reductions.

    def allreduce(self, tensors: Tensors, options: Any = None) -> dist.Work:
        return _last(self._all_reduce("all_reduce", tensor, options) for tensor in tensors)

    def _all_reduce(self, call: str, tensor: torch.Tensor, options: Any) -> dist.Work:
        operands.check("all_reduce", [tensor])
        return self.comm.all_reduce(call, operands.reduction(call, options, tensor), tensor)

    def barrier(self, *_: Any, **__: Any) -> dist.Work:
        work = self._all_reduce("barrier", torch.zeros(1, dtype=torch.float32, device="npu"), None)
        work.wait()
        backend.device().synchronize()
        return work

    def reduce(self, tensors: Tensors, options: Any) -> dist.Work:
        call, (tensor,), root = "reduce", tensors, self._root("reduce", options)
        operands.check(call, tensors)
        op = operands.reduction(call, options, tensor)
        output = tensor if root == self.rank() else None
        return self.comm.reduce(call, op, {root: tensor}, output, count=tensor.numel(), root=root)

    def reduce_scatter(self, outputs: Tensors, lists: Lists, options: Any = None) -> dist.Work:
        call, (output,), (inputs,) = "reduce_scatter", outputs, lists
        operands.check(call, outputs, inputs)
        operands.check_list(call, inputs)
        operands.expect(call, "inputs", len(inputs), self.size())
        operands.expect(call, "elements in the output", output.numel(), inputs[self.rank()].numel())
        op = operands.reduction(call, options, output)
        return self.comm.reduce(call, op, dict(enumerate(inputs)), output)

    def reduce_scatter_single(self, output: Any, source: Any, options: Any = None) -> dist.Work:
        call = "reduce_scatter_tensor"
        operands.check(call, [source], [output])
        operands.expect(call, "elements in the input", source.numel(), self.size() * output.numel())
        check_strides(call, {"output": output})
        op = operands.reduction(call, options, output)
        return self.comm.reduce(call, op, self.comm.parts(source), output, count=output.numel())

    # Copies.

    def broadcast(self, tensors: Tensors, options: Any) -> dist.Work:
        (tensor,), root = tensors, self._root("broadcast", options)
        operands.check("broadcast", tensors)
        return self.comm.broadcast("broadcast", tensor, root)

    def allgather(self, lists: Lists, inputs: Tensors, *_: Any) -> dist.Work:
        (outputs,), (source,) = lists, inputs
        operands.check("all_gather", inputs, outputs)
        operands.check_list("all_gather", outputs)
        operands.expect("all_gather", "outputs", len(outputs), self.size())
        return self.comm.exchange("all_gather", self.comm.to_all(source), dict(enumerate(outputs)))

    def all_gather_single(self, output: torch.Tensor, source: torch.Tensor, *_: Any) -> dist.Work:
        call, comm = "all_gather_into_tensor", self.comm
        operands.check(call, [source, output])
        operands.expect(call, "elements in the output", output.numel(), comm.size * source.numel())
        return comm.exchange(call, comm.to_all(source), comm.parts(output), count=source.numel())

    def gather(self, lists: Lists, inputs: Tensors, options: Any) -> dist.Work:
        (source,), outputs = inputs, lists[0] if lists else []
        root = self._root("gather", options)
        operands.check("gather", inputs, outputs)
        if root == self.rank():
            operands.expect("gather", "outputs", len(outputs), self.size())
            warnings.warn("HCCL has no gather, and runs it as an all_gather.", stacklevel=4)
        return self.comm.exchange("gather", {root: source}, dict(enumerate(outputs)), root=root)

    def scatter(self, outputs: Tensors, lists: Lists, options: Any) -> dist.Work:
        (output,), inputs = outputs, lists[0] if lists else []
        root = self._root("scatter", options)
        operands.check("scatter", outputs, inputs)
        if root == self.rank():
            operands.expect("scatter", "inputs", len(inputs), self.size())
        return self.comm.exchange("scatter", dict(enumerate(inputs)), {root: output}, root=root)

    def alltoall(self, outputs: Tensors, inputs: Tensors, *_: Any) -> dist.Work:
        operands.check("all_to_all", [*inputs, *outputs])
        for tensors in (inputs, outputs):
            operands.expect("all_to_all", "tensors in each list", len(tensors), self.size())
        return self.comm.exchange("all_to_all", dict(enumerate(inputs)), dict(enumerate(outputs)))

    def all_to_all_single(
        self, output: Any, source: Any, output_rows: Sequence[int], rows: Sequence[int], *_: Any
    ) -> dist.Work:
        call = "all_to_all_single"
        operands.check(call, [source, output])
        sends = operands.split(call, source, rows, self.size())
        receives = operands.split(call, output, output_rows, self.size())
        return self.comm.exchange(call, dict(enumerate(sends)), dict(enumerate(receives)))

    # Messages. Tags are ignored.

    def _message(self, call: str, tensors: Tensors, peer: int | None) -> torch.Tensor:
        operands.check(call, tensors)
        if peer is None or peer == self.rank() or not 0 <= peer < self.size():
            raise checks.SOURCE.error(f"{call}: rank {self.rank()} of {self.size()} names {peer}")
        return tensors[0]

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> dist.Work:
        return self.comm.exchange("send", {peer: self._message("send", tensors, peer)}, {})

    def recv(self, tensors: Tensors, peer: Any, tag: int = 0) -> dist.Work:
        return self.comm.exchange("recv", {}, {peer: self._message("recv", tensors, peer)})

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> dist.Work:
        return self.recv(tensors, None)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, *_: Any) -> dist.Work:
        return _last(map(self.all_gather_single, outputs, inputs))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, options: Any
    ) -> Any:
        return _last(map(partial(self.reduce_scatter_single, options=options), outputs, inputs))

    allreduce_coalesced = allreduce


def _last(works: Any) -> dist.Work:
    """Waiting for it waits for all, since they share a stream."""
    return list(works)[-1]


def _create(given: Any, options: ProcessGroupHCCL.Options | None) -> ProcessGroupHCCL:
    return ProcessGroupHCCL(given.store, given.group_rank, given.group_size, options, given)


def register() -> None:
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
    vars(dist)["is_hccl_available"] = lambda: True
    groups.register()
