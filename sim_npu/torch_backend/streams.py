"""`torch.npu`'s streams and events, over the device's own."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Self

import torch

from sim_npu import device as runtime
from sim_npu.torch_backend import state

_wrappers: weakref.WeakValueDictionary[runtime.Stream, "Stream"] = weakref.WeakValueDictionary()


class Stream:
    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        self._wrap(state.device().stream())

    def _wrap(self, inner: runtime.Stream) -> Self:
        self.inner, self.npu_stream, self.stream_id = inner, inner.id, inner.id
        _wrappers[inner] = self
        return self

    @classmethod
    def of(cls, inner: runtime.Stream) -> "Stream":
        return _wrappers.get(inner) or object.__new__(cls)._wrap(inner)

    def __repr__(self) -> str:
        return f"<torch.npu.Stream {self.stream_id}>"

    def __enter__(self) -> Self:
        self.inner.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.inner.__exit__()

    @property
    def device(self) -> Any:
        return torch.device("npu", 0)

    def synchronize(self) -> None:
        self.inner.synchronize()

    def query(self) -> bool:
        return self.record_event().query()

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.inner.wait_stream(stream.inner)

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event


def inner(stream: Stream | None) -> runtime.Stream:
    return state.stream() if stream is None else stream.inner


class Event:
    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self.inner = runtime.Event()

    def record(self, stream: Stream | None = None) -> None:
        self.inner.record(inner(stream))

    def wait(self, stream: Stream | None = None) -> None:
        self.inner.wait(inner(stream))

    def query(self) -> bool:
        return self.inner.query()

    def synchronize(self) -> None:
        self.inner.synchronize()

    def elapsed_time(self, end_event: "Event") -> float:
        return self.inner.elapsed_time(end_event.inner)


class ExternalEvent(Event):
    """Captured, a wait for it holds each replay back until the host records it."""

    def __init__(self) -> None:
        self.inner = runtime.Event(external=True)

    def reset(self, stream: Stream | None = None) -> None:
        """The wait before it has already used the record up."""


def current_stream(device: Any = None) -> Stream:
    return Stream.of(state.stream())


def default_stream(device: Any = None) -> Stream:
    return Stream.of(state.device().default_stream)


def set_stream(stream: Stream) -> None:
    stream.inner.current.stack[-1] = stream.inner


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    with inner(stream):
        yield
