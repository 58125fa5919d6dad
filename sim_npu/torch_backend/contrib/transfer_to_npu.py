"""Importing this sends code that was written for `cuda` to `npu`, as the real module does."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from sim_npu.torch_backend.patches import FACTORIES, FACTORY_METHODS, wrap_factory


def _renamed(value: Any) -> Any:
    if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda":
        return str(value).replace("cuda", "npu")
    return value


def _renaming(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_renamed, args), **{k: _renamed(v) for k, v in kwargs.items()})

    return call


for name in (*FACTORIES, "as_tensor"):
    wrap_factory(name, _renaming)
for owner, names in ((torch.Tensor, (*FACTORY_METHODS, "to")), (torch.nn.Module, ("to",))):
    for name in names:
        setattr(owner, name, _renaming(getattr(owner, name)))
torch.Tensor.cuda, torch.nn.Module.cuda = torch.Tensor.npu, torch.nn.Module.npu
for name, member in vars(torch.npu).items():
    if not name.startswith("_") and hasattr(torch.cuda, name):
        setattr(torch.cuda, name, member)
