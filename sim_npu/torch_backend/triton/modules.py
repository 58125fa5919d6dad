"""The modules that Triton-Ascend adds outside `triton.language`."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from triton.compiler import errors
from triton.errors import TritonError

from sim_npu.errors import LaunchError
from sim_npu.torch_backend import absent
from sim_npu.torch_backend.triton import autotuning, dialect

_ASCEND = "triton.backends.ascend"


class MLIRCompilationError(LaunchError, TritonError):
    """What the stages after the front end raise. Programs catch it to try smaller blocks."""


def _libentry() -> Callable[[Any], Any]:
    """On the device it makes a kernel's dispatch quicker, and changes no result."""
    return lambda kernel: kernel


def _add(name: str, **members: Any) -> None:
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(members, __getattr__=absent.guard(name))
    parent, _, last = name.rpartition(".")
    setattr(importlib.import_module(parent), last, module)
    sys.modules[name] = module


def install() -> None:
    errors.MLIRCompilationError = MLIRCompilationError
    _add("triton.tools.get_ascend_devices", is_compile_on_910_95=False)
    _add("triton.extension")
    _add("triton.extension.buffer")
    _add("triton.extension.buffer.language", **dialect.BUFFERS)
    _add("triton.runtime.libentry", libentry=_libentry)
    for name in ("", ".compiler", ".driver", ".runtime", ".utils"):
        _add(_ASCEND + name)
    tuner, autotune = autotuning.AutoTilingTuner, autotuning.autotune
    _add(f"{_ASCEND}.runtime.autotuner", AutoTilingTuner=tuner, autotune=autotune)
    _add(f"{_ASCEND}.testing", do_bench_npu=absent.function(f"{_ASCEND}.testing.do_bench_npu"))
