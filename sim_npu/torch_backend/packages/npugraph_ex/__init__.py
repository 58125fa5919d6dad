"""The graph compiler `npugraph_ex`. A graph that it is given runs call by call, as it was traced.

So each call meets the gate and the sanitizer, and can be captured in an `NPUGraph`. Rewriting a
graph is the compiler's choice, and this one makes none.
"""

from collections.abc import Callable
from typing import Any

import torch_npu

from npugraph_ex._acl_concrete_graph import static_kernel as _static_kernel
from npugraph_ex.configs.compiler_config import CompilerConfig
from npugraph_ex.npu_fx_compiler import _NpuFxCompiler
from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import absent


def register_replacement(search_fn: Any, replace_fn: Any, *_: Any, **__: Any) -> None:
    """Offers a fusion, which is not taken: the unfused calls give the same result."""


def get_npu_backend(*, compiler_config: Any = None, **others: Any) -> Callable[..., Any]:
    if given := [name for name, value in others.items() if value]:
        raise UnsupportedError(f"get_npu_backend: only compiler_config is modelled, got {given}.")
    return _NpuFxCompiler(compiler_config or CompilerConfig())


def _finalize() -> None:
    """What the compiler does at exit."""
    _static_kernel.uninstall_static_kernel()


_by_name = get_npu_backend()
"""What `torch.compile(backend="npugraph_ex")` finds, through an entry point."""

__getattr__ = absent.guard(__name__)
