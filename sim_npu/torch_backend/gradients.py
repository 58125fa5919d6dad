"""The backward pass of a declared operator: `jax.vjp` of its kernel, as a task on the stream."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch

from sim_npu.gate import Call, Signature
from sim_npu.tensor import TensorDesc
from sim_npu.torch_backend import bridge, fallback, memory, state


def _array(host: torch.Tensor) -> np.ndarray:
    return (host.float() if host.is_floating_point() else host).numpy()


def pull_back(
    params: Any,
    signature: Signature,
    inputs: Sequence[torch.Tensor | None],
    grads: Sequence[torch.Tensor],
    wanted: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    """The gradients of `wanted`, which are among the inputs, from those of the leading outputs.

    A tensor that is wanted twice has its whole gradient the first time, and zero after that.
    """
    results = [torch.zeros(each.shape, dtype=each.dtype, device="npu") for each in wanted]
    if bridge.rehearsing() or not any(grad.numel() for grad in grads):
        return results
    given = [each for each in (*inputs, *grads) if each is not None]
    hosts = {id(each): memory.alias(each) if memory.on_npu(each) else each for each in given}
    targets = {id(x): memory.alias(y) for x, y in reversed([*zip(wanted, results, strict=True)])}
    keys, grad_keys = [id(each) for each in inputs], [id(each) for each in grads]
    descs = [TensorDesc() if x is None else TensorDesc(bridge.dtype_of(x), x.shape) for x in inputs]
    device = state.device()
    call = Call(signature, device.chip, descs)

    def work() -> None:
        arrays = {key: _array(host) for key, host in hosts.items()}

        def forward(varied: dict[int, Any]) -> list[Any]:
            outputs = params.function(call, *map((arrays | varied).get, keys))
            return [output.astype(np.float32) for output in outputs[: len(grad_keys)]]

        with jax.default_device(device.jax_device), torch.inference_mode():
            _, pull = jax.vjp(forward, {key: arrays[key] for key in targets})
            (found,) = pull([arrays[key].astype(np.float32) for key in grad_keys])
            for key, gradient in found.items():
                targets[key].copy_(torch.from_numpy(np.array(gradient)))

    reads = fallback.buffers([each for each in given if memory.on_npu(each)])
    name = f"{params.name} backward"
    state.stream().submit(
        fallback.TorchWork(name, work, reads=reads, writes=fallback.buffers(results))
    )
    return results
