"""Where in the user's code something was asked for."""

import contextlib
import functools
import gc
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

_LIBRARIES = sys.stdlib_module_names | {
    *("sim_npu", "torch_npu", "torch", "triton", "jax", "absl", "typing_extensions"),
    *("pytest", "_pytest", "pluggy"),
}
_TRACED = "<eval_with_key>"
"""How the file name of a graph starts that `torch.compile` has written."""


class _Thread(threading.local):
    behalf = ""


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
    return package in _LIBRARIES or file.startswith(_TRACED)


def _outside(frame: FrameType | None) -> str:
    while frame and is_library(frame.f_globals.get("__name__", ""), frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def in_backward() -> dict[int, FrameType]:
    """The threads that are inside a call of `backward()`, with where each is."""
    collecting = gc.isenabled()
    gc.disable()  # Python 3.11 deadlocks if a collection starts while it lists the threads.
    try:
        threads = sys._current_frames()
    finally:
        if collecting:
            gc.enable()
    return {
        thread: top
        for thread, top in threads.items()
        if any(f.f_code.co_name == "_engine_run_backward" for f, _ in traceback.walk_stack(top))
    }


def caller() -> str:
    """The file and line that led here. On autograd's own thread, that is of `backward()`."""
    if found := _outside(sys._getframe(1)):
        return found
    return next(filter(None, map(_outside, in_backward().values())), "")


@contextlib.contextmanager
def on_behalf_of(launched_at: str) -> Iterator[None]:
    """For work that runs after the line that launched it has returned."""
    before, _thread.behalf = _thread.behalf, launched_at
    try:
        yield
    finally:
        _thread.behalf = before


def culprit() -> str:
    """The file and line to blame for what is found now. Our own commands have no caller."""
    return "" if is_inside("sim_npu.cli") else _thread.behalf or caller()
