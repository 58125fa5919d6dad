"""PyTorch's `make_graphed_callables`, with the `npu` wherever it names CUDA."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch.cuda.graphs import make_graphed_callables as _for_cuda


class _Overlay:
    """A module with a few other members."""

    def __init__(self, module: Any, **members: Any) -> None:
        vars(self).update(members, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def maker() -> Callable[..., Any]:
    """The function has no defaults."""
    seen = _Overlay(
        torch,
        cuda=_Overlay(torch.npu, CUDAGraph=torch.npu.NPUGraph),
        is_autocast_enabled=partial(torch.is_autocast_enabled, "npu"),
        empty_like=torch.zeros_like,  # It warms up on such gradients, which must be no poison.
    )
    return FunctionType(_for_cuda.__code__, _for_cuda.__globals__ | {"torch": seen})
