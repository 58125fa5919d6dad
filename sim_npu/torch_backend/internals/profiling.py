"""Keeps our own work out of PyTorch's profilers, so that a profile lists what the program called.

Kernels and methods are exchanged for quiet ones only while a profiler runs. A launch without one
enters no more functions than it otherwise would.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

from sim_npu.torch_backend.internals import private

Function = Callable[..., Any]

_Range = torch._C._profiler._RecordFunctionFast
_set_recording, _set_flag = (
    torch.autograd._enable_record_function,
    profiler._set_is_profiler_enabled,
)
_plain_config, _UNTIMED = profiler.profile.config, profiler.ProfilerState.KINETO_PRIVATEUSE1
_TIMED_BY_EVENTS = profiler.ProfilerState.KINETO_PRIVATEUSE1_FALLBACK
_is_recording = ctypes.PYFUNCTYPE(ctypes.c_bool)(
    ("_ZN2at23isRecordFunctionEnabledEv", ctypes.PyDLL(private.LIBRARY_PATH))
)
"""Whether this thread tells profilers of its operators."""
_thread = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_hide_frames, _show_frames = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"PyThreadState_{verb}Tracing", ctypes.pythonapi))
    for verb in ("Enter", "Leave")
)
"""From the profiler of Python's own calls, which `with_stack` starts."""

_switches: list[tuple[Function, Any, Any]] = []
"""Each is a setter, what it is given without a profiler, and what it is given with one."""


def is_on() -> bool:
    return profiler._is_profiler_enabled


def _turn(on: bool) -> None:
    _set_flag(on)
    for put, plain, quiet in _switches:
        put(quiet if on else plain)


def _add(put: Function, plain: Any, quiet: Any) -> None:
    _switches.append((put, plain, quiet))
    if is_on():
        put(quiet)


@private.untraced
def _quietly(function: Function, name: Callable[[Any], str] | None, /, *a: Any, **k: Any) -> Any:
    if not _is_recording():
        return function(*a, **k)
    with _Range(name(a[0])) if name else contextlib.nullcontext():
        _set_recording(False)
        _hide_frames(_thread())
        try:
            return function(*a, **k)
        finally:
            _show_frames(_thread())
            _set_recording(True)


def kernel(function: Function) -> Function:
    """For the dispatcher, which has recorded the call already. What it calls is not recorded."""
    switch: Any = functools.partial(function)  # It has no frame, and its function can be replaced.
    plain = switch.func, switch.args, switch.keywords, None
    _add(switch.__setstate__, plain, (_quietly, (function, None), {}, None))
    return switch


def method(owner: type, attribute: str, name: Callable[[Any], str] | None = None) -> None:
    """As `kernel`. If `name` gives one for the object, the call itself is recorded under that."""
    plain = vars(owner)[attribute]

    @private.untraced
    @functools.wraps(plain)
    def quiet(*args: Any, **kwargs: Any) -> Any:
        return _quietly(plain, name, *args, **kwargs)

    _add(functools.partial(setattr, owner, attribute), plain, quiet)


def _config(profile: Any, *args: Any, **kwargs: Any) -> Any:
    """Without `use_kineto`, PyTorch would ask C++ for the device's times, and log each failure."""
    if profile.profiler_kind == _TIMED_BY_EVENTS:
        profile.profiler_kind = _UNTIMED
    return _plain_config(profile, *args, **kwargs)


def register() -> None:
    profiler._set_is_profiler_enabled = _turn  # Each profiler calls it to start and to stop.
    profiler.profile.config = _config


def works() -> bool:
    """It starts no profiler, which takes long and leaves threads behind."""
    before, probe = is_on(), kernel(_is_recording)
    try:
        profiler._run_on_profiler_start()
        hidden = not probe()
        profiler._run_on_profiler_stop()
        shown = probe()
    finally:
        _switches.pop()
        _turn(before)
    names = profiler.profile._start_trace.__code__.co_names
    (legacy := profiler.profile(use_device="npu")).config()
    hooked = {"_run_on_profiler_start", "config"} <= set(names)
    return hidden and shown and hooked and legacy.profiler_kind == _UNTIMED
