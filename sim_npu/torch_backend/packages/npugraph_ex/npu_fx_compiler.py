"""The compiler itself."""

import copy
import operator
from collections.abc import Sequence
from typing import Any

import torch

from npugraph_ex.configs._settings import CompilerSettings
from npugraph_ex.configs.compiler_config import _process_kwargs_options
from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import absent, backend
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors import memory
from sim_npu.verdict.callers import caller

_CONVERSIONS = ("tensor", "as_tensor", "asarray", "new_tensor")


def _only_device(graph: torch.fx.GraphModule) -> torch.device | None:
    """The `npu` that has all of its tensors, if there is one."""
    values = memory.tensors_in([node.meta.get("example_value") for node in graph.graph.nodes])
    devices = {each.device for each in values}
    return values[0].device if len(devices) == 1 and memory.on_npu(values[0]) else None


class _Trial(torch.fx.Interpreter):
    """The device's compiler makes constants of numbers in a list, so no capture uploads them."""

    def run_node(self, node: torch.fx.Node) -> Any:
        if node.op not in ("call_function", "call_method"):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if getattr(node.target, "__name__", node.target) in _CONVERSIONS:
            data = args[node.op == "call_method" :], [*kwargs.values()]
            like = node.meta.get("example_value")
            if memory.on_npu(like) and not memory.tensors_in(data):
                return torch.empty(like.shape, dtype=like.dtype, device=like.device)
        if node.target in (operator.getitem, operator.setitem) and memory.on_npu(args[0]):
            return node.target(args[0], _index(args[1], args[0].device), *args[2:])
        return super().run_node(node)


def _index(part: Any, device: torch.device) -> Any:
    if isinstance(part, tuple):
        return tuple(_index(each, device) for each in part)
    is_numbers = isinstance(part, list) and all(type(each) is int for each in part)
    return torch.empty(len(part), dtype=torch.int64, device=device) if is_numbers else part


def _marks(inputs: Sequence[Any]) -> list[tuple[int, int]]:
    """Where each parameter lies, and how often it has been written."""
    parameters = (each for each in inputs if isinstance(each, torch.nn.Parameter))
    return [(x.data_ptr(), 0 if x.is_inference() else private.version_of(x)) for x in parameters]


class _Compiled:
    def __init__(self, graph: torch.fx.GraphModule, config: CompilerSettings) -> None:
        self.graph = graph
        self._untried = _only_device(graph) if config._captures() else None
        self._freezes = config._freezes()
        self._frozen: list[tuple[int, int]] = []

    def __call__(self, *inputs: Any) -> Any:
        if self._frozen and self._frozen != _marks(inputs):
            raise UnsupportedError(
                f"The call at {caller()} was compiled with frozen_parameter, and a parameter has "
                "since been replaced or written. The device may use the old one, which is not "
                "modelled. Load the weights before the first call, or leave frozen_parameter off."
            )
        results = self.graph(*inputs)
        if self._untried and not backend.stream(self._untried).recording:
            self._try_capture(inputs)
            self._untried = None
        if self._freezes:
            self._frozen = _marks(inputs)
        return results

    def _try_capture(self, inputs: Sequence[Any]) -> None:
        """The capture runs nothing and is dropped. It only refuses what the device's would."""
        counted = tuple(x for x in memory.tensors_in(inputs) if not x.is_inference())
        capture = torch.npu.graph(torch.npu.NPUGraph(), capture_error_mode="thread_local")
        trial = _Trial(self.graph)
        trial.extra_traceback = False  # It would rewrite a refusal's message.
        with (
            backend.using(self._untried),
            torch.no_grad(),
            private.keeping_versions(counted),
            capture,
        ):
            trial.run(*inputs)

    def get_code(self) -> str:
        """No code is generated, so there is none for a client to cache."""
        return ""


class _NpuFxCompiler:
    def __init__(self, compiler_config: CompilerSettings) -> None:
        if not isinstance(compiler_config, CompilerSettings):
            raise TypeError(f"Expected a CompilerConfig, got {compiler_config!r}.")
        self.config = compiler_config

    def _get_compiled_gm(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> _Compiled:
        return _Compiled(graph, self.config)

    def __call__(self, graph: torch.fx.GraphModule, inputs: Sequence[Any], **given: Any) -> Any:
        own = copy.deepcopy(self)
        _process_kwargs_options(own.config, given)
        return own._get_compiled_gm(graph, inputs)


_CompiledFxArtifacts = absent.class_(f"{__name__}._CompiledFxArtifacts")
_CompiledFxGraph = absent.class_(f"{__name__}._CompiledFxGraph")
