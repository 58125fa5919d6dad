"""Importing this sends code that was written for `cuda` to `npu`.

It rewrites only what the real module is known to. So `torch.device("cuda")` is still CUDA's until a
function is given it, and so is `torch.cuda.CUDAGraph`.
"""

import functools
import re
import sys
from inspect import ismodule
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.nn.parallel import DistributedDataParallel

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private
from torch_npu import profiler

_FACTORIES = (
    *("arange", "range", "linspace", "logspace", "eye", "tril_indices", "triu_indices"),
    *("as_tensor", "tensor", "scalar_tensor", "sparse_coo_tensor", "sparse_csr_tensor"),
    *("empty", "empty_strided", "full", "ones", "zeros", "from_file"),
    *("rand", "randint", "randn", "randperm", "normal"),
    *(f"{name}_like" for name in ("empty", "full", "ones", "zeros", "rand", "randint", "randn")),
    *(f"{name}_window" for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")),
)
_METHODS = ("new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")
_PROFILER = ("profile", "schedule", "tensorboard_trace_handler")
_AMP = ("", ".autocast_mode", ".common", ".grad_scaler")
_MODULES = ("", ".memory", ".random", *(f".amp{name}" for name in _AMP))


def _device(value: Any) -> Any:
    """Also the devices in a list, and on both sides of a `map_location`."""
    if isinstance(value, str):
        return "npu" + value[4:] if value == "cuda" or value.startswith("cuda:") else value
    if isinstance(value, torch.device):
        return torch.device("npu", value.index) if value.type == "cuda" else value
    if isinstance(value, dict):
        return {_device(key): _device(each) for key, each in value.items()}
    return [_device(each) for each in value] if isinstance(value, list | tuple) else value


def _backend(value: Any) -> Any:
    """One name, or one for each device, as in "cpu:gloo,cuda:nccl"."""
    if not isinstance(value, str) or "nccl" not in value.lower():
        return value
    return re.sub(r"\bcuda:", "npu:", re.sub(r"\bnccl\b", "hccl", value.lower()))


def _wrap(owner: Any, name: str, **places: int | None) -> Any:
    """`places` has each argument to rewrite, with its position if it can be given by one."""
    function = getattr(owner, name)
    rewrites = [(key, at, _backend if key == "backend" else _device) for key, at in places.items()]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for key, at, rewrite in rewrites:
            if key in kwargs:
                kwargs[key] = rewrite(kwargs[key])
            elif at is not None and at < len(args):
                args = (*args[:at], rewrite(args[at]), *args[at + 1 :])
        return function(*args, **kwargs)

    setattr(owner, name, call)
    return call


def _wrap_factory(module: Any, name: str) -> None:
    """Parts of PyTorch recognise a factory by its identity."""
    private.device_constructors()  # `with torch.device(...)` caches the originals.
    operator = getattr(module, name).__name__
    wrapper = _wrap(module, name, device=None)
    wrapper.__module__, wrapper.__qualname__ = module.__name__, name  # For pickle.
    private.register_builtin(wrapper, f"aten::{operator}")  # For TorchScript.


def _pytorch_asks() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").startswith("torch.")


def _capability(device: Any = None) -> tuple[int, int] | None:
    """PyTorch's compiler compares it, to choose among CUDA's features, and so needs numbers."""
    return torch.npu.get_device_capability(device) or ((0, 0) if _pytorch_asks() else None)


def _properties(device: Any = None) -> Any:
    """Inductor names its cache after AMD's field, unless PyTorch was built for CUDA."""
    properties = torch.npu.get_device_properties(device)
    if _pytorch_asks():
        properties.gcnArchName = properties.name
    return properties


def _send_tensors() -> None:
    for name in _FACTORIES:
        _wrap_factory(torch, name)
    for name in ("fftfreq", "rfftfreq"):
        _wrap_factory(torch.fft, name)
    for name in _METHODS:
        _wrap(torch.Tensor, name, device=None)
    for owner in (torch.Tensor, torch.nn.Module):
        owner.cuda = owner.npu
        _wrap(owner, "cuda", device=1)
        _wrap(owner, "to", device=1)
    _wrap(torch.Tensor, "pin_memory", device=1)
    _wrap(torch.nn.Module, "to_empty", device=None)
    _wrap(torch, "load", map_location=1)
    _wrap(torch, "set_default_device", device=0)
    _wrap(type(torch.Generator), "__call__", device=1)
    _wrap(torch.autocast, "__init__", device_type=1)
    _wrap(torch.amp.GradScaler, "__init__", device=1)
    torch.Tensor.is_cuda = torch.Tensor.is_npu


def _send_groups() -> None:
    _wrap(dist, "init_process_group", backend=0, device_id=None)
    _wrap(dist, "new_group", backend=2, device_id=None)
    dist.init_device_mesh = _wrap(device_mesh, "init_device_mesh", device_type=0)
    _wrap(DistributedDataParallel, "__init__", device_ids=2, output_device=3)
    dist.is_nccl_available = dist.is_hccl_available


def _send_modules() -> None:
    """`torch.cuda` keeps its own modules, since PyTorch reads other names from them."""
    for suffix in _MODULES:
        theirs, ours = sys.modules[f"torch.cuda{suffix}"], sys.modules[f"torch.npu{suffix}"]
        for name, member in vars(ours).items():
            if name in theirs.__all__ and not ismodule(member):
                setattr(theirs, name, member)
    backend.state(backend.Kinds).names.add("cuda")
    torch.cuda.get_device_capability, torch.cuda.get_device_properties = _capability, _properties
    for name in _PROFILER:
        setattr(torch.profiler, name, getattr(profiler, name))
    torch.profiler.ProfilerActivity.CUDA = profiler.ProfilerActivity.NPU


_send_tensors()
_send_groups()
_send_modules()
