"""Tracebacks of the user's mistakes, without the simulator's own frames."""

import functools
import os
import sys
import threading
import traceback
from types import TracebackType
from typing import Any

from sim_npu.verdict.callers import OURS, is_library

KEEP = "SIM_NPU_DEBUG"
"""The environment variable that keeps them."""
_GO_BETWEENS = ("contextlib", "torch._ops")


def chain(error: BaseException | None) -> list[BaseException]:
    """An error, with its causes and the members of its groups."""
    found, pending = {}, [error]
    while pending:
        if (each := pending.pop()) is not None and id(each) not in found:
            found[id(each)] = each
            members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            pending += [each.__cause__, each.__context__, *members]
    return list(found.values())


def _trimmed(error: BaseException | None, frames: TracebackType | None) -> TracebackType | None:
    """Our failures and PyTorch's are `RuntimeError`s. Any other kind may be a fault of ours."""
    if not isinstance(error, RuntimeError) or os.environ.get(KEEP):
        return frames
    kept, below_ours = [], False
    while frames:
        module, code = frames.tb_frame.f_globals.get("__name__", ""), frames.tb_frame.f_code
        is_ours = module.partition(".")[0] in OURS
        below_ours = is_ours or (below_ours and is_library(module, code.co_filename))
        if not (below_ours or module in _GO_BETWEENS):
            kept.append(frames)
        frames = frames.tb_next
    for each in reversed(kept):
        frames = TracebackType(frames, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return frames


def trim(error: BaseException) -> TracebackType | None:
    for each in chain(error):
        each.__traceback__ = _trimmed(each, each.__traceback__)
    return error.__traceback__


@functools.cache
def leave_ours_out() -> None:
    """For uncaught errors, and for those that `logging` and `multiprocessing` print."""
    main, others = sys.excepthook, threading.excepthook
    describe = traceback.TracebackException.__init__

    def in_thread(args: Any) -> None:
        frames = args.exc_value and trim(args.exc_value)
        others(threading.ExceptHookArgs([args.exc_type, args.exc_value, frames, args.thread]))

    @functools.wraps(describe)
    def trimming(self: Any, exc_type: Any, exc_value: Any, exc_traceback: Any, **more: Any) -> None:
        describe(self, exc_type, exc_value, _trimmed(exc_value, exc_traceback), **more)

    sys.excepthook = lambda kind, error, _: main(kind, error, trim(error))
    threading.excepthook = in_thread
    traceback.TracebackException.__init__ = trimming  # type: ignore[method-assign]
