"""vLLM-Ascend's allocator, which tells Python of each segment and lets it unmap them."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from sim_npu._forks import use_device
from sim_npu.device.memory import sleep
from sim_npu.device.memory.segments import Handle, Plugged
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import pinning
from sim_npu.torch_backend.refusals import NO_CALLBACKS
from sim_npu.torch_backend.tensors import memory
from sim_npu.verdict.callers import caller


class _Allocator(backend.State):
    def __init__(self) -> None:
        self.callbacks: tuple[Callable[..., Any], ...] = ()
        self.names: dict[int, str] | None = None
        """Of parameters and buffers, by address, if they were looked for since the last sleep."""


def init_module(on_malloc: Callable[..., Any], on_free: Callable[..., Any], /) -> None:
    """The callbacks serve every pool, also those that were made before."""
    if not (callable(on_malloc) and callable(on_free)):
        raise TypeError(f"init_module takes two functions, got {on_malloc!r} and {on_free!r}.")
    backend.state(_Allocator).callbacks = on_malloc, on_free


def _callback(which: int) -> Callable[..., Any]:
    if not (callbacks := backend.state(_Allocator).callbacks):
        raise NO_CALLBACKS.error(f"The allocation at {caller()} has no callbacks to call")
    return callbacks[which]


def _names() -> dict[int, str]:
    """Each is from the outermost module. This visits every object, so only a finding asks."""
    modules = [x for x in pinning.every_object() if issubclass(type(x), torch.nn.Module)]
    modules = [x for x in modules if hasattr(x, "training")]  # Or it is still being made.
    inner = {id(child) for each in modules for child in each.children()}
    return {
        tensor.untyped_storage().data_ptr(): f"the {kind} {name}"
        for each in modules
        if id(each) not in inner
        for kind, named in (("buffer", each.named_buffers), ("parameter", each.named_parameters))
        for name, tensor in named()
        if memory.on_npu(tensor) and not torch.nn.parameter.is_lazy(tensor)
    }


def _name_of(address: int) -> str:
    if (state := backend.state(_Allocator)).names is None:
        state.names = _names()
    return state.names.get(address, "")


PLUGGED = Plugged(
    lambda handle: _callback(0)(tuple(handle)), lambda address: _callback(1)(address), _name_of
)


def _apply(step: Callable[..., None], call: str, *values: Any) -> None:
    use_device()
    handle = Handle(*map(operator.index, values))
    device = backend.device(handle.device)
    step(device.memory, device.default_stream.scheduler, handle, call)


def python_unmap_and_release(device: int, nbytes: int, address: int, token: int, /) -> None:
    backend.state(_Allocator).names = None
    _apply(sleep.unmap, "python_unmap_and_release", device, nbytes, address, token)


def python_create_and_map(device: int, nbytes: int, address: int, token: int, /) -> None:
    _apply(sleep.map_again, "python_create_and_map", device, nbytes, address, token)
