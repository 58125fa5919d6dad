"""PyTorch's device-neutral API for the `npu`: `torch.accelerator`, streams, events, generators.

A device written in Python gives these nothing to work with: its streams and events do nothing, and
it has no allocator to ask. So the private functions beneath `torch.accelerator` are replaced, and
`torch.Stream`, `torch.Event` and `torch.Generator` make objects of ours, which derive from them.
"""

from inspect import isfunction
from types import ModuleType
from typing import Any

import torch

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import guard, private


def _exchange_device(index: int) -> int:
    before = backend.current()
    backend.select(index)
    return before


_BENEATH: dict[str, Any] = {
    "getDeviceIndex": "current_device",
    "setDeviceIndex": "set_device",
    "exchangeDevice": _exchange_device,
    "maybeExchangeDevice": _exchange_device,
    "getStream": "current_stream",
    "setStream": "set_stream",
    "synchronizeDevice": "synchronize",
    "isAllocatorInitialized": "is_initialized",
    "emptyCache": "empty_cache",
    "emptyHostCache": "host_empty_cache",
    "getDeviceStats": "memory_stats",
    "getMemoryInfo": "mem_get_info",
    "resetPeakStats": "reset_peak_memory_stats",
    "resetAccumulatedStats": "reset_accumulated_memory_stats",
}
"""What takes the place of each private function. A name is that of a function of `torch.npu`."""


def _neutral(original: type, ours: type, default: str) -> type:
    """A class that makes `ours` for the `npu`, and otherwise stands for `original`."""

    class Neutral(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not neutral:
                return super().__call__(*args, **kwargs)
            device = args[0] if args else kwargs.pop("device", None)
            if "stream_id" in kwargs or len(args) == 3:  # A handle to a stream that exists.
                return original(*args, **kwargs)
            device = default if device is None else device
            if isinstance(device, int) or torch.device(device).type == "npu":
                with backend.using(device):
                    return ours(**kwargs)
            return original(device, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return issubclass(type(value), cls)

        def __subclasscheck__(cls, other: type) -> bool:
            return type.__subclasscheck__(original if cls is neutral else cls, other)

    neutral = Neutral(original.__name__, (original,), {"__module__": "torch"})
    return neutral


def look_up() -> None:
    """Raises if a name is gone."""
    for name in _BENEATH:
        private.accelerator_function(name)
    guard.look_up()


def works() -> bool:
    """Whether `torch.accelerator` asks for each function that was replaced, and gets ours."""
    modules = torch.accelerator, torch.accelerator.memory
    members = [each for module in modules for each in vars(module).values()]
    members += vars(torch.accelerator.device_index).values()
    asked = {name for each in filter(isfunction, members) for name in each.__code__.co_names}
    return all(
        f"_accelerator_{name}" in asked
        and private.accelerator_function(name).__module__ == private.__name__
        for name in _BENEATH
    )


def register(npu: ModuleType, generator: type) -> None:
    guard.register()
    for name, ours in _BENEATH.items():
        function = getattr(npu, ours) if isinstance(ours, str) else ours
        private.replace_accelerator_function(name, function)
    torch.Stream = _neutral(torch.Stream, npu.Stream, default="npu")
    torch.Event = _neutral(torch.Event, npu.Event, default="npu")
    torch.Generator = _neutral(torch.Generator, generator, default="cpu")
