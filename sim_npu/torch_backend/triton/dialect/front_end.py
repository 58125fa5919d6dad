"""Runs Triton's front end, which needs no GPU and no back end."""

import functools
import math
import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.compiler import ASTSource, CompilationError, code_generator
from triton.compiler.compiler import filter_traceback
from triton.language import core

from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend.triton.dialect import names
from sim_npu.torch_backend.triton.dialect.generator import Generator

OPTIONS: dict[str, Any] = {
    "debug": True,
    "sanitize_overflow": False,
    "arch": None,
    "num_warps": 1,
    "supported_fp8_dtypes": ("fp8e5", "fp8e5b16", "fp8e4nv", "fp8e4b8"),
    "deprecated_fp8_dot_operand_dtypes": (),
    "default_dot_input_precision": "ieee",
    "allowed_dot_input_precisions": ("ieee", "hf32", "tf32"),
    "max_num_imprecise_acc_default": 0,
}
CODEGEN_FNS: dict[str, Any] = {"min_dot_size": lambda *_: (1, 1, 1)}
_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (triton.__file__, __file__))


def is_library(file: str) -> bool:
    """Whether a line of this file is Triton's or ours, and so not the user's."""
    return file.startswith(_LIBRARIES)


def _lanes(shape: Sequence[int]) -> int:
    """Triton's own check of a block's shape, less its demand for powers of two."""
    if not all(isinstance(size, int) and size > 0 for size in shape):
        raise ValueError(f"A block's sizes must be positive constants, got {list(shape)}.")
    if (lanes := math.prod(shape)) > (limit := core.TRITON_MAX_TENSOR_NUMEL):
        raise ValueError(f"A block holds at most {limit} elements, got {list(shape)}.")
    return lanes


@functools.cache
def install() -> None:
    """Extends Triton for the life of the process."""
    core.validate_block_shape = _lanes
    # The verifier wants powers of two as well. `Semantic` and `Generator` make its other checks.
    ir.module.verify = ir.OpState.verify = lambda _: True
    code_generator.CodeGenerator = Generator
    names.install()


def _generate(source: ASTSource, context: ir.context) -> ir.module:
    """Triton wraps every error in its own, but what is not modelled is no fault of the kernel."""
    options = SimpleNamespace(**OPTIONS)
    try:
        return code_generator.ast_to_ttir(source.fn, source, context, options, CODEGEN_FNS, {})
    except CompilationError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if not isinstance(cause, UnsupportedError):
            filter_traceback(error)
            raise
    raise cause


def emit(source: ASTSource) -> str:
    """A kernel's IR in MLIR's generic form, with locations."""
    context = ir.context()
    ir.load_dialects(context)
    module = _generate(source, context)
    # Only a malformed module prints in the generic form, so give it a function with no end.
    builder = ir.builder(context)
    signature = builder.get_function_ty([], [])
    unfinished = builder.get_or_insert_function(module, "un.finished", signature, "private", False)
    module.push_back(unfinished)
    unfinished.add_entry_block()
    return module.str()
