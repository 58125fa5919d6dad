"""The graph compiler `torchair`, which is `npugraph_ex` here, with settings of its own."""

from collections.abc import Callable
from typing import Any

import npugraph_ex
from npugraph_ex import register_replacement

from sim_npu.torch_backend import absent
from torchair.configs.compiler_config import CompilerConfig
from torchair.ge_concrete_graph.ge_converter.experimental import patch_for_hcom_allreduce as _


def get_npu_backend(*, compiler_config: Any = None, **options: Any) -> Callable[..., Any]:
    config = compiler_config or CompilerConfig()
    return npugraph_ex.get_npu_backend(compiler_config=config, **options)


_by_name = get_npu_backend()
"""What `torch.compile(backend="npu")` finds, through an entry point."""

__getattr__ = absent.guard(__name__)
