"""The backward pass of a declared operator, from its `gradients`, as a task on the stream."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from sim_npu.device.tasks.task import Work
from sim_npu.gate import Call
from sim_npu.runtime import Launcher, programs
from sim_npu.tensor import TensorDesc
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls import bridge
from sim_npu.torch_backend.calls.modes import mode
from sim_npu.torch_backend.tensors import memory, poison


def pull_back(
    params: Any,
    inputs: Sequence[Any],
    grads: Sequence[torch.Tensor | None],
    wanted: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    """The gradients of `wanted`, which are among the inputs, from those of the leading outputs.

    A tensor that is wanted twice has its whole gradient the first time, and zero after that.
    """
    results = [torch.empty(each.shape, dtype=each.dtype, device="npu") for each in wanted]
    if not mode().has_data or not any(grad is not None and grad.numel() for grad in grads):
        return [each.zero_() for each in results]
    backend.stream().submit(_Backward(params, inputs, grads, wanted, results))
    return results


def _host(tensor: Any) -> Any:
    return memory.alias(tensor) if memory.on_npu(tensor) else tensor


def _array(host: torch.Tensor | None) -> np.ndarray | None:
    if host is None:
        return None
    return (host.float() if host.is_floating_point() else host).numpy(force=True)


class _Backward(Work):
    """It holds the tensors' memory and not the tensors, as any task does."""

    def __init__(
        self,
        params: Any,
        inputs: Sequence[Any],
        grads: Sequence[torch.Tensor | None],
        wanted: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
    ) -> None:
        self._params, self._device = params, backend.device()
        signature = Launcher(params, self._device).signature
        inputs = [torch.tensor(x, device="cpu") if isinstance(x, list) else x for x in inputs]
        descs = [TensorDesc(*() if x is None else (bridge.dtype_of(x), x.shape)) for x in inputs]
        self._call = Call(signature, self._device.chip, descs)
        named = {s.name: x for s, x in zip(signature.inputs, inputs, strict=False) if x is not None}
        given = [*named.values(), *grads]
        self._slots, self._given = list(named), [*map(_host, given)]
        slots = {id(x): [name for name in named if named[name] is x] for x in wanted}
        pairs = zip(wanted, results, strict=True)
        self._results = [(memory.alias(result), slots.pop(id(x), [])) for x, result in pairs]
        """Each with the inputs whose gradients it sums."""
        reads, writes = memory.buffers([*filter(memory.on_npu, given)]), memory.buffers(results)
        super().__init__(f"{params.name} backward", self._write, reads=reads, writes=writes)

    def _gradients(self, given: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
        programs.trim()
        arrays = [*map(_array, given)]
        inputs, grads = dict(zip(self._slots, arrays, strict=False)), arrays[len(self._slots) :]
        with jax.default_device(self._device.jax_device), np.errstate(all="ignore"):
            found = self._params.gradients(self._call, inputs, grads)
            return [_sum(found, slots, result.shape) for result, slots in self._results]

    @torch.inference_mode()
    def _write(self) -> None:
        for (result, _), values in zip(self._results, self._gradients(self._given), strict=True):
            result.copy_(values)

    @torch.inference_mode()
    def pass_poison(self, operands: object) -> None:
        """Poison reaches what NaN in its place would. The forward step has checked the indices."""
        given, sources = list(self._given), []
        for at, x in enumerate(given):
            if x is not None and x.is_floating_point() and (mask := poison.of(x)) is not None:
                sources.append(x)
                given[at] = x.masked_fill(mask, torch.nan)
        traced = self._gradients(given) if sources else [None] * len(self._results)
        for (result, _), values in zip(self._results, traced, strict=True):
            spoiled = None if values is None else values.isnan()
            poison.mark(result, spoiled if spoiled is not None and spoiled.any() else None, sources)


def _sum(found: Mapping[str, Any], slots: list[str], shape: Sequence[int]) -> torch.Tensor:
    first, *others = [np.asarray(found[x]).reshape(shape) for x in slots] or [np.zeros(shape)]
    return torch.from_numpy(np.require(sum(others, first), requirements=["W", "C"]))
