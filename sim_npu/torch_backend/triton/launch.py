"""Puts our compiler in the place of Triton's, behind Triton's own `JITFunction.run`."""

import sys
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.triton.options import parse


def _compile(
    src: ASTSource | str,
    target: GPUTarget | None = None,
    options: dict[str, Any] | None = None,
    _env_vars: object = None,
) -> CompiledKernel:
    try:
        from sim_npu.torch_backend.triton.kernels import Kernel  # The compiler is slow to import.
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("llvmlite"):
            raise
        raise UnsupportedError(
            "Cannot run Triton kernels without llvmlite. Install sim-npu's triton extra."
        ) from None
    if not isinstance(src, ASTSource):
        raise UnsupportedError("triton.compile: a file of IR is not modelled. Give an ASTSource.")
    target = target or triton.runtime.driver.active.get_current_target()
    return Kernel(src, target, parse(options or {}))


def _background_key(source: ASTSource, compiler: object, options: object, *_: object) -> str:
    """Tells apart what `AsyncCompileMode` compiles. Upstream's key hashes all of Triton's files."""
    return f"{id(source.fn)}-{source.hash()}-{options}"


def install() -> None:
    triton.compile = triton.compiler.compile = triton.compiler.compiler.compile = _compile
    vars(sys.modules["triton.runtime.jit"])["get_cache_key"] = _background_key
    private.untraced(triton.JITFunction.run)
