"""The compiler itself."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from npugraph_ex.configs._settings import Settings
from npugraph_ex.configs.compiler_config import _process_kwargs_options
from sim_npu.torch_backend import absent


class _Compiled:
    def __init__(self, graph: torch.fx.GraphModule) -> None:
        self.graph = graph

    def __call__(self, *inputs: Any) -> Any:
        return self.graph(*inputs)

    def get_code(self) -> str:
        """No code is generated, so there is none for a client to cache."""
        return ""


class _NpuFxCompiler:
    def __init__(self, compiler_config: Settings) -> None:
        if not isinstance(compiler_config, Settings):
            raise TypeError(f"Expected a CompilerConfig, got {compiler_config!r}.")
        self.config = compiler_config

    def _get_compiled_gm(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> _Compiled:
        return _Compiled(graph)

    def __call__(self, graph: torch.fx.GraphModule, inputs: Sequence[Any], **given: Any) -> Any:
        _process_kwargs_options(copy.deepcopy(self.config), given)  # It refuses bad ones.
        return self._get_compiled_gm(graph, inputs)


_CompiledFxArtifacts = absent.class_(f"{__name__}._CompiledFxArtifacts")
_CompiledFxGraph = absent.class_(f"{__name__}._CompiledFxGraph")
