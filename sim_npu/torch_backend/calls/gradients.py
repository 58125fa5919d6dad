"""The backward pass of a declared operator, from its `gradients`, as a task on the stream."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch

from sim_npu.device.tasks.task import Work
from sim_npu.gate import Call
from sim_npu.runtime import Launcher
from sim_npu.tensor import TensorDesc
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls import bridge
from sim_npu.torch_backend.calls.modes import mode
from sim_npu.torch_backend.tensors import memory


def _array(host: torch.Tensor) -> np.ndarray:
    return (host.float() if host.is_floating_point() else host).numpy()


def pull_back(
    params: Any,
    inputs: Sequence[Any],
    grads: Sequence[torch.Tensor],
    wanted: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    """The gradients of `wanted`, which are among the inputs, from those of the leading outputs.

    A tensor that is wanted twice has its whole gradient the first time, and zero after that.
    """
    results = [torch.zeros(each.shape, dtype=each.dtype, device="npu") for each in wanted]
    if not mode().has_data or not any(grad.numel() for grad in grads):
        return results
    device = backend.device()
    signature = Launcher(params, device).signature
    inputs = [torch.tensor(x, device="cpu") if isinstance(x, list) else x for x in inputs]
    named = {s.name: x for s, x in zip(signature.inputs, inputs, strict=False) if x is not None}
    given = [*named.values(), *grads]
    hosts = [memory.alias(each) if memory.on_npu(each) else each for each in given]
    first = {id(x): memory.alias(y) for x, y in reversed([*zip(wanted, results, strict=True)])}
    targets = {name: first[id(x)] for name, x in named.items() if id(x) in first}
    descs = [TensorDesc() if x is None else TensorDesc(bridge.dtype_of(x), x.shape) for x in inputs]
    call, names = Call(signature, device.chip, descs), list(named)

    def work() -> None:
        arrays = [_array(host) for host in hosts]
        with jax.default_device(device.jax_device), torch.inference_mode():
            values = dict(zip(names, arrays, strict=False))
            found = params.gradients(call, values, arrays[len(names) :])
            for target in first.values():
                target.zero_()
            for name, target in targets.items():
                target += torch.from_numpy(np.array(found[name]))

    reads = memory.buffers([each for each in given if memory.on_npu(each)])
    name = f"{params.name} backward"
    backend.stream().submit(Work(name, work, reads=reads, writes=memory.buffers(results)))
    return results
