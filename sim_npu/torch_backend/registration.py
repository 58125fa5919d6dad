"""Registers the device, its kernels and its calls with PyTorch, which keeps them for good."""

import functools
import importlib
import pkgutil
import sys
from types import ModuleType

import torch

from sim_npu.errors import NpuError
from sim_npu.ops import Operator
from sim_npu.ops.define import registry
from sim_npu.torch_backend import absent, calls, profiles, triton
from sim_npu.torch_backend.aten import autocast, composites
from sim_npu.torch_backend.aten import kernels as aten
from sim_npu.torch_backend.calls import binding, extension, overloads, sgl_kernel
from sim_npu.torch_backend.distributed import hccl, library
from sim_npu.torch_backend.internals import accelerator, guard, private, storage
from sim_npu.torch_backend.runtime.generators import Generator
from sim_npu.torch_backend.tensors import memory
from sim_npu.torch_backend.tensors.sharing import handles
from sim_npu.torch_backend.transfer import loading
from sim_npu.verdict import tracebacks

_WRAPPED = ("npu_format_cast", "get_npu_format")
"""`torch_npu` has functions of these names, which wrap the calls."""


def _import_package(folder: str) -> ModuleType:
    """Ours, whatever else has its name."""
    sys.path.insert(0, folder)
    try:
        importlib.import_module("torch_npu.atb")  # The package may be in the middle of its import.
        importlib.import_module("torch_npu.npu")
        importlib.import_module("torch_npu.multiprocessing")
    finally:
        sys.path.remove(folder)
    return sys.modules["torch_npu"]


def _publish(package: ModuleType) -> None:
    """Puts the calls that have been defined on `torch_npu`."""
    atb = overloads.calls_in("atb")
    vars(package.atb).update(atb)
    # ATB's calls that write in place sit on the package itself too.
    in_place = {name: op for name, op in atb.items() if name[0] == "_" and "latent" not in name}
    own = overloads.calls_in("npu") | in_place
    vars(package).update({name: op for name, op in own.items() if name not in _WRAPPED})


@functools.cache
def register(folder: str) -> list[torch.library.Library]:
    """`folder` holds the packages. The cache keeps the libraries, and so their kernels."""
    if private.backend_name() != "privateuseone":
        raise NpuError(
            "Cannot install the stand-in: PyTorch's one slot for an outside device is taken by "
            f"{private.backend_name()!r}. If the real torch_npu loads itself, "
            "set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )
    for module in pkgutil.iter_modules(calls.__path__):
        importlib.import_module(f"{calls.__name__}.{module.name}")
    for name in ("calls", "fused_experts"):
        importlib.import_module(f"sim_npu.torch_backend.distributed.{name}")
    package = _import_package(folder)
    npu = package.npu
    private.set_up_backend("npu", npu, device_guard=guard.Guard())
    for name in [name for name in sys.modules if name.startswith("torch_npu.npu.")]:
        # Or Python would load each a second time.
        sys.modules[name.replace("torch_npu", "torch", 1)] = sys.modules[name]
    libraries = [*aten.register(), composites.register(), *autocast.register()]

    def offer(operator: type[Operator]) -> None:
        if binding.bind(operator):
            _publish(package)

    registry.watch(offer)
    storage.register(memory.resize_storage)
    storage.register_sharing(handles, package.multiprocessing.reductions.reduce_npu_tensor)
    accelerator.register(npu, Generator)
    hccl.register()
    profiles.register(npu)
    library.register()
    extension.install()
    sgl_kernel.install()
    triton.install()
    loading.install()
    for space in overloads.NAMESPACES:
        absent.guard_namespace(getattr(torch.ops, space))
    sys.meta_path.append(absent.ModuleWatch())
    tracebacks.leave_ours_out()
    return libraries
