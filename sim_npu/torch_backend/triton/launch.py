"""Puts our compiler in the place of Triton's, behind Triton's own `JITFunction.run`."""

import gc
import sys
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend.triton.options import parse


def _compile(
    src: ASTSource | str,
    target: GPUTarget | None = None,
    options: dict[str, Any] | None = None,
    _env_vars: object = None,
) -> CompiledKernel:
    from sim_npu.torch_backend.triton.kernels import Kernel  # It imports torch and the compiler.

    if not isinstance(src, ASTSource):
        raise UnsupportedError("triton.compile: a file of IR is not modelled. Give an ASTSource.")
    target = target or triton.runtime.driver.active.get_current_target()
    return Kernel(src, target, parse(options or {}))


def _background_key(source: ASTSource, compiler: object, options: object, *_: object) -> str:
    """Tells apart what `AsyncCompileMode` compiles. Upstream's key hashes all of Triton's files."""
    return f"{id(source.fn)}-{source.hash()}-{options}"


def _interpret_nothing() -> None:
    """With TRITON_INTERPRET set, `triton.jit` makes functions that would run unchecked."""
    was_set = triton.knobs.runtime.interpret
    vars(triton.knobs.runtime)["interpret"] = False  # An assignment would change the environment.
    if not (was_set and (interpreter := sys.modules.get("triton.runtime.interpreter"))):
        return
    for each in gc.get_objects():
        if type(each) is interpreter.InterpretedFunction:
            function, keywords, each.__class__ = each.fn, each.kwargs, triton.JITFunction
            triton.JITFunction.__init__(each, function, **keywords)
            if hasattr(tl.tensor, name := each.__name__) and getattr(tl, name, None) is each:
                setattr(tl.tensor, name, each)


def install() -> None:
    _interpret_nothing()
    triton.compile = triton.compiler.compile = triton.compiler.compiler.compile = _compile
    sys.modules["triton.runtime.jit"].get_cache_key = _background_key  # type: ignore[attr-defined]
