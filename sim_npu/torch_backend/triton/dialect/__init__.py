"""Makes upstream Triton's front end speak Triton-Ascend's language."""

from sim_npu.torch_backend.triton.dialect.front_end import (
    CODEGEN_FNS,
    OPTIONS,
    emit,
    install,
    is_library,
)

__all__ = ["CODEGEN_FNS", "OPTIONS", "emit", "install", "is_library"]
