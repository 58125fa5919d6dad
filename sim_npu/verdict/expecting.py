"""Errors that a test expects do not fail it."""

import functools
import unittest.case
from typing import Any

from sim_npu.verdict import reporter


@functools.cache
def watch_unittest() -> None:
    context = unittest.case._AssertRaisesContext
    leave = context.__exit__

    def __exit__(self: Any, kind: Any, error: Any, frames: Any) -> bool:
        __tracebackhide__ = True
        if matched := leave(self, kind, error, frames):
            reporter.expected(error)
        return matched

    context.__exit__ = __exit__  # type: ignore[method-assign]


@functools.cache
def watch_pytest(info: Any) -> None:
    """`pytest.raises` fills its `ExceptionInfo` once it has matched."""
    fill = info.fill_unfilled

    def fill_unfilled(self: Any, exc_info: Any) -> None:
        reporter.expected(exc_info[1])
        fill(self, exc_info)

    info.fill_unfilled = fill_unfilled
