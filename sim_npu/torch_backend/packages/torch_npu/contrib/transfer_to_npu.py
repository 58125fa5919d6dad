"""Importing this sends code that was written for `cuda` to `npu`, as the real module does."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from sim_npu.torch_backend.internals import private

_FACTORIES = (
    *("arange", "empty", "empty_like", "empty_strided", "eye", "full", "full_like", "linspace"),
    *("ones", "ones_like", "rand", "rand_like", "randint", "randint_like", "randn"),
    *("randn_like", "randperm", "tensor", "zeros", "zeros_like", "as_tensor"),
)
_METHODS = ("new_empty", "new_full", "new_ones", "new_zeros", "to")
_CUDAS_OWN = ("graphs", "random", "streams")
"""PyTorch itself reads from these modules."""


def _renamed(value: Any) -> Any:
    if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda":
        return str(value).replace("cuda", "npu")
    return value


def _renaming(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_renamed, args), **{k: _renamed(v) for k, v in kwargs.items()})

    return call


def _wrap_factory(name: str) -> None:
    """Replaces `torch.<name>`, which parts of PyTorch recognise by its identity."""
    private.device_constructors()  # `with torch.device(...)` caches the originals.
    wrapper = _renaming(getattr(torch, name))
    wrapper.__module__, wrapper.__qualname__ = "torch", name  # For pickle.
    private.register_builtin(wrapper, f"aten::{name}")  # For TorchScript.
    setattr(torch, name, wrapper)


for name in _FACTORIES:
    _wrap_factory(name)
for owner, names in ((torch.Tensor, _METHODS), (torch.nn.Module, ("to",))):
    for name in names:
        setattr(owner, name, _renaming(getattr(owner, name)))
torch.Tensor.cuda, torch.nn.Module.cuda = torch.Tensor.npu, torch.nn.Module.npu
for name, member in vars(torch.npu).items():
    if not name.startswith("_") and name not in _CUDAS_OWN and hasattr(torch.cuda, name):
        setattr(torch.cuda, name, member)
