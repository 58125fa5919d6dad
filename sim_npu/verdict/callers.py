"""Where in the user's code something was asked for."""

import contextlib
import functools
import gc
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

OURS = ("sim_npu", "torch_npu", "fla_npu", "cann_ops_transformer", "npugraph_ex", "torchair")
"""The packages of ours whose code can be on a stack."""
_LIBRARIES = {
    *(*OURS, "torch", "triton", "jax", "absl", "typing_extensions"),
    *("pytest", "_pytest", "pluggy"),
}
_GENERATED = ("<eval_with_key>", ".py:codegen(")
"""In the file names of code that `torch.compile` has written."""


class _Thread(threading.local):
    place = ""
    """Where the work that it is running was launched."""


_thread = _Thread()


def is_inside(module: str) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


@functools.cache
def is_library(module: str, file: str) -> bool:
    """Whether this code only passes a user's calls on. A user's module may have any name."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return file.startswith((sys.base_prefix, "<"))
    return package in _LIBRARIES or any(mark in file for mark in _GENERATED)


def _outside(frame: FrameType | None) -> str:
    while frame:
        names, file = frame.f_globals, frame.f_code.co_filename
        if not is_library(("__name__" in names and names["__name__"]) or "", file):
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def threads() -> dict[int, FrameType]:
    collecting = gc.isenabled()
    gc.disable()  # Python 3.11 deadlocks if a collection starts while it lists the threads.
    try:
        return sys._current_frames()
    finally:
        if collecting:
            gc.enable()


def caller() -> str:
    """The file and line that led here. On autograd's own thread, that is of `backward()`."""
    if found := _outside(sys._getframe(1)):
        return found
    for top in threads().values():
        names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(top))
        if "_engine_run_backward" in names and (found := _outside(top)):
            break
    return found


@contextlib.contextmanager
def on_behalf_of(launched_at: str) -> Iterator[_Thread]:
    """For work that runs after the line that launched it has returned. `place` may be changed."""
    before, _thread.place = _thread.place, launched_at
    try:
        yield _thread
    finally:
        _thread.place = before


def culprit() -> str:
    """The file and line to blame for what is found now. Our own commands have no caller.

    For a thread that runs none of the user's code, it is where the main thread is.
    """
    if is_inside("sim_npu.cli"):
        return ""
    main = threading.main_thread().ident or 0
    return _thread.place or caller() or _outside(threads().get(main))
