"""Where in the user's code something was asked for."""

import functools
import sys
from types import FrameType

_OUR_FRAMES = ("sim_npu", "torch", "triton", "contextlib", "typing_extensions")


def is_inside(module: str) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


@functools.cache
def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in _OUR_FRAMES


def caller() -> str:
    """The file and line, outside this package and torch, that led here."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _is_ours(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
