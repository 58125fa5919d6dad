"""Runs Triton's front end, which needs no GPU and no back end."""

import functools
import math
import os
import threading
from types import SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.compiler import ASTSource, code_generator
from triton.language import core, semantic

OPTIONS: dict[str, Any] = {
    "debug": True,
    "sanitize_overflow": False,
    "arch": None,
    "num_warps": 1,
    "supported_fp8_dtypes": ("fp8e5", "fp8e5b16", "fp8e4nv", "fp8e4b8", "fp8e4b15"),
    "deprecated_fp8_dot_operand_dtypes": (),
    "default_dot_input_precision": "ieee",
    "allowed_dot_input_precisions": ("ieee", "hf32", "tf32"),
    "max_num_imprecise_acc_default": 0,
}
CODEGEN_FNS: dict[str, Any] = {"min_dot_size": lambda *_: (1, 1, 1)}
_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (triton.__file__, __file__))
_ONE_AT_A_TIME = threading.RLock()


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def _arange(self: Any, start: int, end: int, *, ret_ty: Any = None) -> tl.tensor:
    kind = tl.block_type(tl.int32, [end - start])
    return tl.tensor(self.builder.create_make_range(kind.to_ir(self.builder), start, end), kind)


@functools.cache
def install() -> None:
    core.validate_block_shape = math.prod
    semantic.TritonSemantic.arange = _arange
    ir.module.verify = ir.OpState.verify = lambda self: True


def emit(src: ASTSource) -> str:
    with _ONE_AT_A_TIME:
        context = ir.context()
        ir.load_dialects(context)
        options = SimpleNamespace(**OPTIONS)
        module = code_generator.ast_to_ttir(src.fn, src, context, options, CODEGEN_FNS, {})
        builder = ir.builder(context)
        kind = builder.get_function_ty([], [])
        unfinished = builder.get_or_insert_function(module, "unfinished", kind, "private", False)
        module.push_back(unfinished)
        unfinished.add_entry_block()
        return module.str()
