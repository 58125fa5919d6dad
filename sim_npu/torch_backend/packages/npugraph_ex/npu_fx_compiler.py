"""The compiler itself."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from npugraph_ex.configs._settings import CompilerSettings
from npugraph_ex.configs.compiler_config import _process_kwargs_options
from sim_npu.torch_backend import absent, backend
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors import memory


def _only_device(graph: torch.fx.GraphModule) -> torch.device | None:
    """The `npu` that has all of its tensors, if there is one."""
    values = memory.tensors_in([node.meta.get("example_value") for node in graph.graph.nodes])
    devices = {each.device for each in values}
    return values[0].device if len(devices) == 1 and memory.on_npu(values[0]) else None


class _Compiled:
    def __init__(self, graph: torch.fx.GraphModule, captures: bool) -> None:
        self.graph = graph
        self._untried = _only_device(graph) if captures else None

    def __call__(self, *inputs: Any) -> Any:
        results = self.graph(*inputs)
        if self._untried and not backend.stream(self._untried).recording:
            self._try_capture(inputs)
            self._untried = None
        return results

    def _try_capture(self, inputs: Sequence[Any]) -> None:
        """The capture runs nothing and is dropped. It only refuses what the device's would."""
        counted = tuple(x for x in memory.tensors_in(inputs) if not x.is_inference())
        capture = torch.npu.graph(torch.npu.NPUGraph(), capture_error_mode="thread_local")
        with (
            backend.using(self._untried),
            torch.no_grad(),
            private.keeping_versions(counted),
            capture,
        ):
            self.graph(*inputs)

    def get_code(self) -> str:
        """No code is generated, so there is none for a client to cache."""
        return ""


class _NpuFxCompiler:
    def __init__(self, compiler_config: CompilerSettings) -> None:
        if not isinstance(compiler_config, CompilerSettings):
            raise TypeError(f"Expected a CompilerConfig, got {compiler_config!r}.")
        self.config = compiler_config

    def _get_compiled_gm(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> _Compiled:
        return _Compiled(graph, self.config._captures())

    def __call__(self, graph: torch.fx.GraphModule, inputs: Sequence[Any], **given: Any) -> Any:
        own = copy.deepcopy(self)
        _process_kwargs_options(own.config, given)
        return own._get_compiled_gm(graph, inputs)


_CompiledFxArtifacts = absent.class_(f"{__name__}._CompiledFxArtifacts")
_CompiledFxGraph = absent.class_(f"{__name__}._CompiledFxGraph")
