"""What `kernel[grid](...)`, a warm-up and autotuning do in place of compiling."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.triton.builder import BUILDER
from sim_npu.torch_backend.triton.source import interpreted


class CompiledKernel:
    """What a launch or a warm-up returns. It can be launched again, with positional arguments."""

    def __init__(self, kernel: JITFunction, arguments: dict[str, Any]) -> None:
        self._kernel, self.name = kernel, kernel.__name__
        self._constants = {p.name: arguments[p.name] for p in kernel.params if p.is_constexpr}

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, stream: object = None) -> None:
            names = self._kernel.arg_names
            if len(args) < len(names):  # Triton-Ascend's launchers take no constants.
                names = [name for name in names if name not in self._constants]
            self._kernel[grid](**dict(zip(names, args, strict=True)) | self._constants)

        return launch


def _run(kernel: JITFunction, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    """Keywords that name no parameter, such as `multibuffer`, are options for the compiler."""
    from sim_npu.torch_backend.triton.task import KernelTask  # It imports torch.

    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    own = {name: value for name, value in kwargs.items() if name in kernel.signature.parameters}
    try:
        bound = kernel.signature.bind(*args, **own)
    except TypeError as error:
        raise TypeError(f"Triton kernel {kernel.__name__}: {error}.") from None
    bound.apply_defaults()
    if not warmup:
        grid = grid(bound.arguments) if callable(grid) else grid
        backend.stream().submit(KernelTask(kernel, grid, bound.arguments))
    return CompiledKernel(kernel, bound.arguments)


def _call(function: JITFunction, /, *args: Any, **kwargs: Any) -> Any:
    if BUILDER.accesses is None:
        name = function.__name__
        raise RuntimeError(f"Cannot call {name} outside a kernel. Launch it: {name}[grid](...).")
    return interpreted(function.fn)(*args, **kwargs)


def _ignoring_options(function: Callable[..., Any]) -> Callable[..., Any]:
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        return function(*args, **{name: options[name] for name in options if name in known})

    return call


def install() -> None:
    JITFunction.run, JITFunction.__call__ = _run, _call
    # With TRITON_INTERPRET set, `triton.jit` makes these instead, and they would run unchecked.
    twin = functools.cache(lambda kernel: JITFunction(kernel.fn))
    InterpretedFunction.run = lambda kernel, /, *args, **kwargs: _run(twin(kernel), *args, **kwargs)
    InterpretedFunction.__call__ = _call
    InterpretedFunction.__new__ = lambda _, function, **options: JITFunction(function, **options)
    # Every configuration ties without being run, so the first that survives pruning is chosen.
    Autotuner._bench = lambda *args, **kwargs: [0.0, 0.0, 0.0]
    Autotuner.check_disk_cache = lambda self, key, configs, choose: choose()
    triton.Config.__init__ = _ignoring_options(triton.Config.__init__)
    triton.autotune = _ignoring_options(triton.autotune)
