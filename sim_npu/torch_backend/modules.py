"""Builds `torch_npu` and `torch.npu` in memory, and registers the device with PyTorch."""

import functools
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from sim_npu.errors import NpuError
from sim_npu.torch_backend import accelerator, aten, graphs, hccl, patches, queries, streams, vendor
from sim_npu.torch_backend.packages import Package, assemble, unmodelled, unmodelled_class

_IMPORTED_ONLY = {
    "npu_fusion_attention": 'In transformers, choose attn_implementation="eager" or "sdpa".',
    "_npu_paged_attention": "",
    "profiler.dynamic_profile.init": "Record a trace with sim-npu's --trace.",
    "profiler.dynamic_profile.step": "Record a trace with sim-npu's --trace.",
}
"""Functions that clients import without calling them, each with what to do instead."""


def _public(module: ModuleType) -> dict[str, Any]:
    """The functions and classes that a module defines."""
    return {
        name: value
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
    }


def _npu() -> dict[str, Any]:
    members = _public(queries) | _public(streams) | _public(graphs)
    hidden = ("inner", "dispatch", "_Updatable")
    members = {name: value for name, value in members.items() if name not in hidden}
    allocator = unmodelled_class("torch.npu.memory.NPUPluggableAllocator")
    members |= {"config": queries.config, "memory.NPUPluggableAllocator": allocator}
    return {f"npu.{name}": value for name, value in members.items()}


def _cast_format(input: Any, acl_format: int, customize_dtype: Any = None) -> Any:
    return torch.ops.npu.npu_format_cast(input, acl_format, customize_dtype)


def _register_atb_extensions() -> None:
    """The ATB calls are there from the start."""


def _calls() -> dict[str, Any]:
    from sim_npu.torch_backend import bridge, calls

    own, atb = (
        {name: getattr(getattr(torch.ops, space), name) for name in bridge.DEFINED[space]}
        for space in ("npu", "atb")
    )
    # The calls that write in place sit on the package itself, and the rest on `atb`.
    own |= {name: op for name, op in atb.items() if name[0] == "_" and "workspace" not in name}
    own |= {f"atb.{name}": op for name, op in atb.items()}
    return own | {"npu_format_cast": _cast_format, "Format": calls.formats.Format}


@functools.cache
def _build() -> tuple[dict[str, Package], list[torch.library.Library]]:
    if torch._C._get_privateuse1_backend_name() != "privateuseone":
        raise NpuError(
            "Cannot install the stand-in: PyTorch's one slot for an outside device is taken by "
            f"{torch._C._get_privateuse1_backend_name()!r}. If the real torch_npu loads itself, "
            "set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )
    members = {
        **_npu(),
        **{name: unmodelled(f"torch_npu.{name}", fix) for name, fix in _IMPORTED_ONLY.items()},
        "_C._NPUTaskGroupHandle": graphs.TaskGroupHandle,
        "_C._weak_ref_tensor": torch.Tensor.detach,
        "_C._distributed_c10d.ProcessGroupHCCL": hccl.ProcessGroupHCCL,
        "_inductor.__doc__": "Inductor generates no code for the simulated device.",
        "op_plugin.atb._atb_ops._register_atb_extensions": _register_atb_extensions,
        "contrib.__path__": [str(Path(__file__).with_name("contrib"))],
        "hifloat8": 290,
        "float8_e8m0fnu": 293,
        "float4_e2m1fn_x2": 296,
        "__version__": torch.__version__.partition("+")[0],
        "__sim_npu__": True,
        **_calls(),
    }
    packages = assemble({f"torch_npu.{name}": value for name, value in members.items()})
    npu = packages["torch_npu.npu"]
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", npu)
    libraries = aten.register()
    patches.apply()
    accelerator.register()
    hccl.register()
    vendor.install()
    return packages, libraries


def register() -> None:
    sys.modules.update(_build()[0])
