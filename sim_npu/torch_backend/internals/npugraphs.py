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


def _copied(value: Any) -> Any:
    """Unlike `clone`, it keeps the format tag."""
    return torch.empty_like(value).copy_(value) if isinstance(value, torch.Tensor) else value


def _outline(value: Any, is_static: bool) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    return value.shape, value.stride(), is_static and value.data_ptr()


class _Capture:
    """It reads static inputs, such as parameters, where they lie, and copies of the others."""

    def __init__(self, run: Callable[..., Any], inputs: list[Any], static: Collection[int]) -> None:
        self._copies = {
            at: _copied(each)
            for at, each in enumerate(inputs)
            if at not in static and isinstance(each, torch.Tensor)
        }
        self._graph = torch.npu.NPUGraph()
        with torch.npu.graph(self._graph, capture_error_mode="thread_local"):
            self._outputs = run(*(self._copies.get(at, each) for at, each in enumerate(inputs)))

    def __call__(self, inputs: list[Any]) -> list[Any]:
        for at, copy in self._copies.items():
            copy.copy_(inputs[at])
        self._graph.replay()
        return [*map(_copied, self._outputs)]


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
