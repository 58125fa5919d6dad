"""Marks and ranges that a program puts into its traces."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private
from torch_npu.npu.streams import Stream
from torch_npu.profiler import _arguments as check


class _Ranges(backend.State):
    lasting = True  # A program may end one after the device has been replaced.

    def __init__(self) -> None:
        self.numbers = itertools.count(1)
        self.open: dict[int, tuple[str, Stream | None, str]] = {}


def _is_valid(name: str, message: str, stream: Stream | None, domain: str) -> bool:
    call, holds = f"mstx.{name}", stream is None or isinstance(stream, Stream)
    return (
        check.text(call, "message", message)
        and check.text(call, "domain", domain)
        and check.expect(holds, call, "stream", "a torch.npu.Stream or None", stream)
    )


def _tell(message: str, stream: Stream | None, domain: str, **details: Any) -> None:
    """A stream that is being captured runs nothing, and so has no time to give the mark."""
    queue = None if stream is None or stream.is_capturing() else stream.inner.queue
    scheduler = backend.first().default_stream.scheduler
    if (observers := scheduler.observers).all:
        with (
            scheduler.lock,
            observers.watching("mark", message, None, None, queue, domain=domain, **details),
        ):
            pass


class mstx:
    """Programs call these on the class, or on an instance."""

    @staticmethod
    @private.between_graphs
    def mark(message: str, stream: Stream | None = None, domain: str = "default") -> None:
        if _is_valid("mark", message, stream, domain):
            _tell(message, stream, domain)

    @staticmethod
    @private.between_graphs
    def range_start(message: str, stream: Stream | None = None, domain: str = "default") -> int:
        if not _is_valid("range_start", message, stream, domain):
            return 0
        ranges = backend.state(_Ranges)
        ranges.open[number := next(ranges.numbers)] = message, stream, domain
        _tell(message, stream, domain, begins=number)
        return number

    @staticmethod
    @private.between_graphs
    def range_end(range_id: int, domain: str = "default") -> None:
        call, ranges = "mstx.range_end", backend.state(_Ranges).open
        holds = isinstance(range_id, int) and range_id in ranges
        if check.expect(holds, call, "range_id", "an open range's, from range_start", range_id):
            own = ranges[range_id][-1]
            if check.expect(domain == own, call, "domain", f"the range's own, {own!r}", domain):
                _tell(*ranges.pop(range_id), ends=range_id)

    @staticmethod
    def mstx_range(
        msg: str, stream: Stream | None = None, domain: str = "default"
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """A decorator that makes each call a range."""
        if not _is_valid("mstx_range", msg, stream, domain):
            return lambda function: function

        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def ranged(*args: Any, **kwargs: Any) -> Any:
                number = mstx.range_start(msg, stream, domain)
                try:
                    return function(*args, **kwargs)
                finally:
                    mstx.range_end(number, domain)

            return ranged

        return decorate
