"""Makes upstream Triton's front end speak Triton-Ascend's language.

Triton-Ascend is built on Triton 3.6, so where later releases type a value otherwise, or refuse
more, this package follows 3.6.
"""

from sim_npu.torch_backend.triton.dialect.front_end import (
    CODEGEN_FNS,
    OPTIONS,
    emit,
    install,
    is_library,
)
from sim_npu.torch_backend.triton.dialect.names import BUFFERS

__all__ = ["BUFFERS", "CODEGEN_FNS", "OPTIONS", "emit", "install", "is_library"]
