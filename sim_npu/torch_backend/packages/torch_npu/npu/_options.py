"""The options of the process, and its switches for autocast."""

from typing import Any

import torch

from sim_npu.torch_backend import absent, backend

_SYNC_DEBUG_MODES = ("default", "warn", "error")


class _Modes(backend.State):
    def __init__(self) -> None:
        self.jit_compile = not backend.device().chip.has_bf16  # Only older chips start with it.


class _Config:
    """The options are the `Backend`'s, and so start afresh on a new device."""

    def __getattr__(self, name: str) -> Any:
        return getattr(backend.active.options, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(backend.active.options, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(backend.active.options, name)


class _Inductor:
    """Stands for each class that Inductor asks a device for, and refuses any use of it."""

    __call__ = absent.function("Inductor", 'On the npu, pass backend="aot_eager" to torch.compile.')

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self()


config = _Config()
Scheduling = PythonWrapperCodegen = CppWrapperCodegen = WrapperFxCodegen = _Inductor()


def set_option(options: dict[str, str]) -> None:
    """The other options steer a compiler that is not here."""
    if "ALLOW_INTERNAL_FORMAT" in options:
        config.allow_internal_format = options["ALLOW_INTERNAL_FORMAT"] == "enable"


def set_compile_mode(jit_compile: bool = False) -> None:
    """Operators are the same here in either mode."""
    backend.state(_Modes).jit_compile = bool(jit_compile)


def is_jit_compile_false() -> bool:
    return not backend.state(_Modes).jit_compile


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """Whether a call that makes the host wait for a stream passes, warns or raises."""
    if debug_mode in _SYNC_DEBUG_MODES:
        debug_mode = _SYNC_DEBUG_MODES.index(debug_mode)
    if not isinstance(debug_mode, int) or not 0 <= debug_mode < len(_SYNC_DEBUG_MODES):
        raise RuntimeError(
            f"set_sync_debug_mode: expected 0, 1, 2 or one of {_SYNC_DEBUG_MODES}, "
            f"got {debug_mode!r}."
        )
    backend.active.sync_debug = debug_mode


def get_sync_debug_mode() -> int:
    return backend.active.sync_debug


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_autocast_enabled() -> bool:
    return torch.is_autocast_enabled("npu")


def set_autocast_enabled(enable: bool) -> None:
    torch.set_autocast_enabled("npu", enable)


def get_autocast_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("npu")


def set_autocast_dtype(dtype: torch.dtype) -> None:
    torch.set_autocast_dtype("npu", dtype)
