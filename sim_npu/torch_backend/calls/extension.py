"""vLLM-Ascend's compiled extension: the module `vllm_ascend_C`, and `torch.ops._C_ascend`.

Its operators are there from the start. Most are bound from their declarations.
"""

import importlib.abc
import os
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from sim_npu.device.tasks.task import Work
from sim_npu.errors import UnsupportedError
from sim_npu.gate.signature import fold
from sim_npu.ops.cache.preprocess.fork import MlaPreprocessFork
from sim_npu.torch_backend import absent, backend
from sim_npu.torch_backend.calls.bridge import launch, made
from sim_npu.torch_backend.calls.modes import in_earnest
from sim_npu.torch_backend.calls.overloads import define
from sim_npu.torch_backend.calls.wrapping import check_strides
from sim_npu.torch_backend.tensors import allocators, memory

MODULE = "vllm_ascend.vllm_ascend_C"
_ALLOCATOR = ("init_module", "python_create_and_map", "python_unmap_and_release")


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Takes the place of the extension, even of one that was built: that needs the hardware."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == MODULE else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = absent.guard(MODULE)
        for name in _ALLOCATOR:
            setattr(module, name, getattr(allocators, name))


@define(
    "_C_ascend",
    "mla_preprocess(Tensor hiddenState, Tensor wdqkv, Tensor? descale0, Tensor gamma1, "
    "Tensor? beta1, Tensor wuq, Tensor? descale1, Tensor gamma2, Tensor? cos, Tensor? sin, "
    "Tensor wuk, Tensor kv_cache, Tensor kv_cache_rope, Tensor slotmapping, Tensor? quant_scale0, "
    "Tensor? quant_offset0, Tensor? bias0, Tensor? quant_scale1, Tensor? quant_offset1, "
    "Tensor? bias1, Tensor? ctkv_scale, Tensor? q_nope_scale, str? cache_mode, str? quant_mode, "
    "bool? enable_inner_out, Tensor(a!) q_out0, Tensor(b!) kv_cache_out0, Tensor(c!) q_out1, "
    "Tensor(d!) kv_cache_out1, Tensor(e!) inner_out) "
    "-> (Tensor(a!), Tensor(b!), Tensor(c!), Tensor(d!), Tensor(e!))",
)
def _mla_preprocess(a: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    """vLLM-Ascend's version of MlaPreprocess."""
    check_strides("mla_preprocess", vars(a))
    options = ("cache_mode", "quant_mode", "enable_inner_out")
    params = made(MlaPreprocessFork, **{name: vars(a)[name] for name in options if vars(a)[name]})
    given = {fold(name): value for name, value in vars(a).items()} | {"input": a.hiddenState}
    inputs, outputs = ([given[fold(name)] for name in x] for x in (params.inputs, params.outputs))
    launch(params, inputs, outputs, aclnn=True)
    return a.q_out0, a.kv_cache_out0, a.q_out1, a.kv_cache_out1, a.inner_out


@define("_C_ascend", "get_physical_device_id(int user_device_id) -> int")
def _physical_id(a: SimpleNamespace) -> int:
    """The machine's number for a visible device."""
    return backend.physical_ids()[backend.checked(a.user_device_id)]


@define("_C_ascend", "get_npu_view_from_cpu_tensor(Tensor cpu_tensor) -> Tensor?")
def _mapped_view(a: SimpleNamespace) -> None:
    """Gives `None`.

    As on a device that does not register pinned memory, which is the default.
    """
    if (setting := "pinned_mem_register:True") in os.environ.get("PYTORCH_NPU_ALLOC_CONF", ""):
        raise UnsupportedError(
            "get_npu_view_from_cpu_tensor: a device view of host memory is not modelled. "
            f"Remove {setting} from PYTORCH_NPU_ALLOC_CONF."
        )


@define("_C_ascend", "device_print(str msg) -> ()")
@in_earnest
def _print(a: SimpleNamespace) -> None:
    """Prints a message when the stream gets there."""
    backend.stream().submit(Work("device_print", partial(print, a.msg, flush=True)))


@define("_C_ascend", "device_print_tensor(Tensor tensor) -> ()")
@in_earnest
def _print_tensor(a: SimpleNamespace) -> None:
    """Prints a tensor.

    It prints when the stream gets there, and so again at each replay.
    """
    on_device = [a.tensor] * memory.on_npu(a.tensor)
    work = partial(print, memory.alias(a.tensor) if on_device else a.tensor.clone(), flush=True)
    backend.stream().submit(Work("device_print_tensor", work, reads=memory.buffers(on_device)))


def install() -> None:
    sys.meta_path.insert(0, _Finder())
