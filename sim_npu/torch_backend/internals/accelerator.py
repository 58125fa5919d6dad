"""PyTorch's device-neutral API for the `npu`: `torch.accelerator`, streams, events, generators.

A device written in Python gives these nothing to work with: its streams and events do nothing, and
it has no allocator to ask. So the private functions beneath `torch.accelerator` are replaced, and
`torch.Stream`, `torch.Event` and `torch.Generator` make objects of ours, which derive from them.
"""

from typing import Any

import torch

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import guard, private
from sim_npu.torch_backend.runtime import queries, streams
from sim_npu.torch_backend.runtime.generators import Generator


def _exchange_device(index: int) -> int:
    before = queries.current_device()
    queries.set_device(index)
    return before


def _reset_totals(device: Any) -> None:
    memory = backend.device(device).memory
    memory.retries = memory.refusals = 0


_BENEATH: dict[str, Any] = {
    "getDeviceIndex": queries.current_device,
    "setDeviceIndex": queries.set_device,
    "exchangeDevice": _exchange_device,
    "maybeExchangeDevice": _exchange_device,
    "getStream": streams.current_stream,
    "setStream": streams.set_stream,
    "synchronizeDevice": queries.synchronize,
    "isAllocatorInitialized": queries.is_initialized,
    "emptyCache": queries.empty_cache,
    "emptyHostCache": lambda: None,  # Pinned memory is not cached here.
    "getDeviceStats": queries.memory_stats,
    "getMemoryInfo": queries.mem_get_info,
    "resetPeakStats": queries.reset_peak_memory_stats,
    "resetAccumulatedStats": _reset_totals,
}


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


def register() -> None:
    guard.register()
    for name, function in _BENEATH.items():
        private.replace_accelerator_function(name, function)
    torch.Stream = _neutral(torch.Stream, streams.Stream, default="npu")
    torch.Event = _neutral(torch.Event, streams.Event, default="npu")
    torch.Generator = _neutral(torch.Generator, Generator, default="cpu")
