"""Builds `torch_npu` and `torch.npu` in memory, and registers the device with PyTorch."""

import functools
import importlib
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from sim_npu.errors import NpuError
from sim_npu.ops import Operator
from sim_npu.ops.define import registry
from sim_npu.torch_backend import absent, calls, vendor
from sim_npu.torch_backend.aten import autocast, composites
from sim_npu.torch_backend.aten import kernels as aten
from sim_npu.torch_backend.calls import binding, formats, overloads
from sim_npu.torch_backend.distributed import hccl
from sim_npu.torch_backend.internals import accelerator, guard, private
from sim_npu.torch_backend.internals import storage as patches
from sim_npu.torch_backend.packages import Package, assemble, unmodelled, unmodelled_class
from sim_npu.torch_backend.runtime import generators, graphs, queries, streams
from sim_npu.torch_backend.tensors import memory
from sim_npu.verdict import tracebacks

_IMPORTED_ONLY = {
    "profiler.dynamic_profile.init": "Record a trace with sim-npu's --trace.",
    "profiler.dynamic_profile.step": "Record a trace with sim-npu's --trace.",
}
"""Functions that clients import without calling them, each with what to do instead."""
_INDUCTOR_HOOKS = ("Scheduling", "PythonWrapperCodegen", "CppWrapperCodegen", "WrapperFxCodegen")


class _Inductor:
    """Stands for each class that Inductor asks a device for, and refuses any use of it."""

    __call__ = unmodelled("Inductor", 'On the npu, pass backend="aot_eager" to torch.compile.')

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self()


def _public(module: ModuleType) -> dict[str, Any]:
    """The functions and classes that a module defines."""
    return {
        name: value
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
    }


def _npu() -> dict[str, Any]:
    members = _public(queries) | _public(streams) | _public(graphs) | generators.MEMBERS
    hidden = ("inner", "numbered", "dispatch", "_capture_stream", "_object", "_Updatable")
    members = {name: value for name, value in members.items() if name not in hidden}
    allocator = unmodelled_class("torch.npu.memory.NPUPluggableAllocator")
    members |= dict.fromkeys(_INDUCTOR_HOOKS, _Inductor())
    members |= {f"amp.{name}": value for name, value in autocast.AMP.items()}
    members |= {"config": queries.config, "memory.NPUPluggableAllocator": allocator}
    return {f"npu.{name}": value for name, value in members.items()}


def _get_option(name: str) -> bytes | None:
    if name != "ALLOW_INTERNAL_FORMAT":
        return None
    return b"enable" if queries.config.allow_internal_format else b"disable"


def _set_option(options: dict[str, str]) -> None:
    """The other options steer a compiler that is not here."""
    if "ALLOW_INTERNAL_FORMAT" in options:
        queries.config.allow_internal_format = options["ALLOW_INTERNAL_FORMAT"] == "enable"


def _register_atb_extensions() -> None:
    """The ATB calls are there from the start."""


_WRAPPERS = {"npu_format_cast": formats.npu_format_cast, "get_npu_format": formats.get_npu_format}


def _publish(package: Package) -> None:
    """Puts the calls that have been defined on `torch_npu`, unless a function there wraps one."""
    for space, name in overloads.DEFINED:
        op = getattr(getattr(torch.ops, space), name)
        if space == "atb":
            setattr(package.atb, name, op)
        # ATB's calls that write in place sit on the package itself too.
        in_place = space == "atb" and name[0] == "_" and "latent" not in name
        if (space == "npu" or in_place) and name not in _WRAPPERS:
            setattr(package, name, op)


@functools.cache
def _build() -> tuple[dict[str, Package], list[torch.library.Library]]:
    if private.backend_name() != "privateuseone":
        raise NpuError(
            "Cannot install the stand-in: PyTorch's one slot for an outside device is taken by "
            f"{private.backend_name()!r}. If the real torch_npu loads itself, "
            "set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )
    for module in pkgutil.iter_modules(calls.__path__):
        importlib.import_module(f"{calls.__name__}.{module.name}")
    members = {
        **_npu(),
        **{name: unmodelled(f"torch_npu.{name}", fix) for name, fix in _IMPORTED_ONLY.items()},
        "_C._NPUTaskGroupHandle": graphs.TaskGroupHandle,
        "_C._npu_getOption": _get_option,
        "npu.set_option": _set_option,
        "_C._weak_ref_tensor": memory.weak_reference,
        "_C._distributed_c10d.ProcessGroupHCCL": hccl.ProcessGroupHCCL,
        "_inductor.__doc__": "Inductor generates no code for the simulated device.",
        "op_plugin.atb._atb_ops._register_atb_extensions": _register_atb_extensions,
        "contrib.__path__": [str(Path(__file__).with_name("contrib"))],
        "hifloat8": 290,
        "float8_e8m0fnu": 293,
        "float4_e2m1fn_x2": 296,
        "__version__": torch.__version__.partition("+")[0],
        "__sim_npu__": True,
        "atb.__doc__": "The wrappers of ATB's operations.",
        "Format": formats.Format,
        **_WRAPPERS,
    }
    packages = assemble({f"torch_npu.{name}": value for name, value in members.items()})
    npu = packages["torch_npu.npu"]
    private.set_up_backend("npu", npu, device_guard=guard.Guard())
    libraries = [*aten.register(), composites.register(), *autocast.register()]

    def offer(operator: type[Operator]) -> None:
        if binding.bind(operator):
            _publish(packages["torch_npu"])

    registry.watch(offer)
    patches.apply()
    accelerator.register()
    hccl.register()
    vendor.install()
    for space in ("npu", "atb", "_C_ascend"):
        absent.guard_namespace(getattr(torch.ops, space))
    sys.meta_path.append(absent.ModuleWatch())
    tracebacks.leave_ours_out()
    return packages, libraries


def register() -> None:
    sys.modules.update(_build()[0])
