"""`torch.npu`'s graph capture and task update, over the device's recordings."""

import contextlib
import copy
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from sim_npu import device as runtime
from sim_npu.device.memory.allocator import Pool
from sim_npu.device.refusals import UNJOINED
from sim_npu.device.streams.scheduler import Group
from sim_npu.errors import LaunchError, NpuError
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls.wrapping import warn
from sim_npu.torch_backend.refusals import (
    CAPTURE_SETTING,
    DEFAULT_STREAM,
    ERROR_MODE,
    UNUSED_UPDATE,
)
from sim_npu.torch_backend.runtime import queries, streams
from sim_npu.torch_backend.runtime.streams import Stream
from sim_npu.verdict.callers import caller

TaskGroupHandle = Group

_ERROR_MODES = ("global", "thread_local", "relaxed")
_CALLS = {type(op).__call__.__code__ for op in (torch.ops.aten.add, torch.ops.aten.add.Tensor)}
_handles = itertools.count(1)
_pools: weakref.WeakValueDictionary[Any, Pool] = weakref.WeakValueDictionary()
_default_streams: dict[int, Stream] = {}
_dispatching: dict[runtime.Recording | None, list["_Updatable"]] = {}
"""The captures in progress that give each attention call an event and a group."""


@dataclass
class _Updatable:
    function: Callable[[SimpleNamespace], Any]
    arguments: SimpleNamespace
    group: Group
    event: runtime.Event


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_handles)


def _check_settings() -> None:
    if os.environ.get("TASK_QUEUE_ENABLE", "").strip() == "2":
        problem = "capture_begin: a graph cannot be captured under TASK_QUEUE_ENABLE=2"
        raise CAPTURE_SETTING.error(problem, "Set it to 0 or 1.")
    setting = "pin_memory_expandable_segments:True"
    if setting in os.environ.get("PYTORCH_NPU_ALLOC_CONF", "").replace(" ", ""):
        problem = f"capture_begin: a graph cannot be captured under {setting}"
        raise CAPTURE_SETTING.error(problem, "Remove it from PYTORCH_NPU_ALLOC_CONF.")


class NPUGraph:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._recording: runtime.Recording | None = None
        self._updatable: list[_Updatable] | None = None
        self._pool: Any = None

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        if self._recording is not None:
            raise NpuError("This graph already holds a capture. Call reset(), or make another.")
        if capture_error_mode not in _ERROR_MODES:
            raise ERROR_MODE.error(f"capture_begin got capture_error_mode={capture_error_mode!r}")
        _check_settings()
        if backend.stream() is backend.device().default_stream:
            raise DEFAULT_STREAM.error("capture_begin: the default stream cannot be captured")
        self._recording = backend.stream().begin_capture(relaxed=capture_error_mode == "relaxed")
        if capture_error_mode == "global":
            self._recording.thread = None
        self._pool = pool or graph_pool_handle()
        self._recording.pool = _pools.setdefault(self._pool, self._recording.pool)
        self._updates = backend.device().stream()

    def capture_end(self) -> None:
        stream = backend.stream()
        _dispatching.pop(stream.recording, None)
        try:
            stream.end_capture()
        except LaunchError as error:
            if error.rule == UNJOINED.name:
                self.reset()
            raise

    def _captured(self) -> runtime.Recording:
        if self._recording is None:
            raise NpuError("This graph holds no capture. Record one with torch.npu.graph(g).")
        return self._recording

    def replay(self) -> None:
        self._captured().replay()

    def pool(self) -> Any:
        self._captured()
        return self._pool

    def update(self, cpu_update_input: Sequence[Mapping[str, Any]]) -> None:
        """Replaces keywords of the attention calls: one dict for all, or one for each."""
        calls = self._updatable
        if calls is None:
            raise NpuError("update() needs a graph captured with auto_dispatch_capture=True.")
        if len(cpu_update_input) not in (1, len(calls)):
            got = len(cpu_update_input)
            raise NpuError(f"Expected 1 or {len(calls)} dicts in cpu_update_input, got {got}.")
        captured = {name for call in calls for name in call.arguments.given}
        if unused := sorted({name for each in cpu_update_input for name in each} - captured):
            warn(UNUSED_UPDATE, f"The update at {caller()} sets {', '.join(unused)} for no call")
        for call, changes in zip(calls, itertools.cycle(cpu_update_input)):
            known = vars(call.arguments)
            known.update({name: value for name, value in changes.items() if name in known["given"]})
            with self._updates.update(call.group):
                call.function(call.arguments)
            call.event.record(self._updates)


def _capture_stream() -> Stream:
    """Graphs share memory only if they are captured on one stream."""
    kept = _default_streams.get(backend.current())
    if kept is None or kept.inner.current is not backend.stream().current or kept.is_capturing():
        kept = _default_streams[backend.current()] = Stream()
    return kept


@contextlib.contextmanager
def graph(
    npu_graph: NPUGraph,
    pool: Any = None,
    stream: Stream | None = None,
    auto_dispatch_capture: bool = False,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    queries.empty_cache()
    with streams.stream(stream or _capture_stream()):
        npu_graph.capture_begin(pool, capture_error_mode)
        if auto_dispatch_capture:
            npu_graph._updatable = _dispatching[npu_graph._captured()] = []
        try:
            yield
        except BaseException:
            with contextlib.suppress(LaunchError):  # The block had no chance to join its streams.
                npu_graph.capture_end()
            raise
        npu_graph.capture_end()


def _typed_keywords() -> set[str]:
    """Those of the call in `torch.ops` that led here. The dispatcher drops any at its default."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code not in _CALLS:
        frame = frame.f_back
    return set(frame.f_locals["kwargs"]) if frame else set()


def dispatch(function: Callable[[SimpleNamespace], Any], arguments: SimpleNamespace) -> Any:
    """Calls `function`, as an updatable task if the capture asks for that.

    An update calls it again with `arguments.out` set to the first call's results, if it has any.
    """
    stream = backend.stream()
    calls = _dispatching.get(stream.recording) if stream.recording else None
    if calls is None:
        return function(arguments)
    event = runtime.Event(external=True)
    event.wait(stream)
    with stream.group() as group:
        results = function(arguments)
    kept = copy.copy(arguments)
    kept.given = arguments.given | _typed_keywords()
    kept.out = getattr(kept, "out", None) if results is None else results
    calls.append(_Updatable(function, kept, group, event))
    return results


def is_current_stream_capturing() -> bool:
    return backend.stream().recording is not None


def graph_task_group_begin(stream: Stream) -> None:
    stream.inner.begin_group()


def graph_task_group_end(stream: Stream) -> Group:
    return stream.inner.end_group()


def graph_task_update_begin(stream: Stream, handle: Group) -> None:
    stream.inner.begin_update(handle)


def graph_task_update_end(stream: Stream) -> None:
    stream.inner.end_update()
