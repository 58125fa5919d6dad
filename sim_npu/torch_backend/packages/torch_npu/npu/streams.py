"""`torch.npu`'s streams and events, over the device's own."""

import collections
import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, Self

from sim_npu import device as runtime
from sim_npu.torch_backend import absent, backend
from sim_npu.torch_backend.internals import backward, private
from sim_npu.torch_backend.refusals import SECOND_WAIT
from torch_npu.npu._contexts import Reusable

_POOL_SIZE = 32


class _Pools(backend.State):
    """Each device hands out the same few streams of each priority in turn."""

    def __init__(self) -> None:
        self._streams: dict[tuple[int, bool], collections.deque[runtime.Stream]] = {}

    def take(self, device: Any, priority: int) -> runtime.Stream:
        key = backend.index_of(device), priority < 0
        pool = self._streams.setdefault(key, collections.deque(maxlen=_POOL_SIZE))
        pool.append(
            taken := pool[0] if len(pool) == _POOL_SIZE else backend.device(device).stream()
        )
        return taken


class _Wrappers(backend.State):
    def __init__(self) -> None:
        self.of: weakref.WeakValueDictionary[runtime.Stream, Stream] = weakref.WeakValueDictionary()


class Stream(Reusable, private.Stream):
    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, **known: Any) -> Self:
        if "stream_id" in known:
            current = backend.stream(device := known.get("device_index")).current
            return cls._wrap(current.by_id[known["stream_id"]], device)
        return cls._wrap(backend.state(_Pools).take(backend.named(device), priority), device)

    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        self.priority = priority

    @classmethod
    def _wrap(cls, inner: runtime.Stream, device: Any) -> Self:
        index, kind = backend.index_of(device), private.DEVICE_TYPE
        self = super().__new__(cls, stream_id=inner.id, device_index=index, device_type=kind)
        self.inner, self.npu_stream = inner, inner.id
        backend.state(_Wrappers).of[inner] = self
        return self

    @classmethod
    def of(cls, inner: runtime.Stream, device: Any) -> "Stream":
        return backend.state(_Wrappers).of.get(inner) or cls._wrap(inner, device)

    def __repr__(self) -> str:
        return f"<torch.npu.Stream {self.stream_id}>"

    def __enter__(self) -> Self:
        super().__enter__()
        return self

    def _context(self) -> contextlib.AbstractContextManager[None]:
        return _on(self)

    def is_capturing(self) -> bool:
        return self.inner.recording is not None

    def synchronize(self) -> None:
        if backend.active.sync_debug:
            backend.announce_wait("Stream.synchronize")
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
    return backend.stream(backend.index_of(None)) if stream is None else stream.inner


class Event(private.Event):
    ipc_handle = absent.function("torch.npu.Event.ipc_handle", "Synchronize the stream instead.")

    def __new__(cls, *_: Any, **__: Any) -> Self:
        return super().__new__(cls, "npu")

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self.inner = runtime.Event() if enable_timing else runtime.Event._untimed()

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
        self._awaited_in: weakref.WeakSet[runtime.Recording] = weakref.WeakSet()

    def record(self, stream: Stream | None = None) -> None:
        self._awaited_in.clear()
        super().record(stream)

    def wait(self, stream: Stream | None = None) -> None:
        if recording := inner(stream).recording:
            if recording in self._awaited_in:
                raise SECOND_WAIT.error("ExternalEvent.wait: one record can serve only one wait")
            self._awaited_in.add(recording)
        super().wait(stream)

    def reset(self, stream: Stream | None = None) -> None:
        """The wait before it has already used the record up."""
        self._awaited_in.clear()


def current_stream(device: Any = None) -> Stream:
    return Stream.of(backend.stream(backend.index_of(backend.named(device))), device)


def default_stream(device: Any = None) -> Stream:
    return Stream.of(backend.device(backend.index_of(backend.named(device))).default_stream, device)


def set_stream(stream: Stream) -> None:
    backend.select(stream.device_index)
    stream.inner.current.stack[-1] = stream.inner
    backward.note_change(stream.inner)


@contextlib.contextmanager
def _on(stream: Stream) -> Iterator[None]:
    with backend.using(stream.device_index):
        before = backend.stream()
        try:
            with stream.inner:
                backward.note_change(stream.inner)
                yield
        finally:
            backward.note_change(before)


class StreamContext(Reusable):
    """Makes a stream, and its device, the current ones. With `None` it changes nothing."""

    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def _context(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.stream is None else _on(self.stream)


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)
