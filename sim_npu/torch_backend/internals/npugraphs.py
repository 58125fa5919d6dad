"""The `npugraphs` back end of `torch.compile`, after PyTorch's `cudagraphs`.

A graph runs call by call when it first meets some sizes, is captured the second time, and is
replayed from then on. Only Dynamo imports this module, which is slow to import.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.cudagraphs import get_device_node_mapping
from torch._guards import TracingContext
from torch._inductor.utils import get_first_incompatible_cudagraph_node

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private


def _room_for(value: torch.Tensor) -> torch.Tensor:
    """The graph was traced for its strides, and its calls check the format tag."""
    room = torch.empty_like(value)
    is_alike = room.stride() == value.stride()
    return room if is_alike else value.new_empty_strided(value.shape, value.stride())


def _fill(target: torch.Tensor, source: torch.Tensor) -> None:
    """Along an axis that was expanded, there is only one element to copy."""
    once = tuple(slice(None if stride else 1) for stride in source.stride())
    target[once].copy_(source[once])


def _result(value: Any, kept: dict[torch.UntypedStorage, torch.UntypedStorage]) -> Any:
    """It lies in a copy of its storage, so that results which share memory still do."""
    if not isinstance(value, torch.Tensor):
        return value
    if (storage := value.untyped_storage()) not in kept:
        kept[storage] = storage.clone()
    place = value.storage_offset(), value.shape, value.stride()
    return value.new_empty(0).set_(kept[storage], *place)


def _outline(value: Any, is_static: bool) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    return value.shape, value.stride(), is_static and value.data_ptr()


class _Capture:
    """It reads static inputs, such as parameters, where they lie, and copies of the others."""

    def __init__(self, run: Callable[..., Any], inputs: list[Any], static: Collection[int]) -> None:
        self._copies = {
            at: _room_for(each)
            for at, each in enumerate(inputs)
            if at not in static and isinstance(each, torch.Tensor)
        }
        self._graph = torch.npu.NPUGraph()
        with torch.npu.graph(self._graph, capture_error_mode="thread_local"):
            self._outputs = run(*(self._copies.get(at, each) for at, each in enumerate(inputs)))

    def __call__(self, inputs: list[Any]) -> list[Any]:
        for at, copy in self._copies.items():
            _fill(copy, inputs[at])
        self._graph.replay()
        statics = (each for at, each in enumerate(inputs) if at not in self._copies)
        storages = (each.untyped_storage() for each in statics if isinstance(each, torch.Tensor))
        kept = {each: each for each in storages}
        return [_result(each, kept) for each in self._outputs]


class _Graph:
    def __init__(self, graph: torch.fx.GraphModule, static: Collection[int]) -> None:
        self._boxed_call = True  # It takes a list. Wrappers copy only an instance's own members.
        self._run, self._static = graph.forward, static
        self._captures: dict[object, _Capture | None] = {}
        devices = [*get_device_node_mapping(graph)]
        is_fit = len(devices) == 1 and devices[0].type == "npu"
        is_fit = is_fit and not get_first_incompatible_cudagraph_node(graph)
        self._device = devices[0] if is_fit else None
        """`None` if it is never captured: it uses the host, or a size that depends on data."""

    @private.untraced
    def __call__(self, inputs: list[Any]) -> Any:
        if self._device is None or backend.stream(self._device).recording:
            return self._run(*inputs)
        outlines = (_outline(each, at in self._static) for at, each in enumerate(inputs))
        key = backend.active, *outlines
        if key not in self._captures:
            self._captures[key] = None
            return self._run(*inputs)
        with backend.using(self._device):
            capture = self._captures[key] or _Capture(self._run, inputs, self._static)
            self._captures[key] = capture
            return capture(inputs)


def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
    return aot_autograd(
        fw_compiler=lambda x, _: _Graph(x, TracingContext.get().fw_metadata.static_input_indices),
        bw_compiler=lambda x, _: _Graph(x, ()),
    )(graph, inputs)
