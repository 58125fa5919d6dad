"""`torch.npu`'s graph capture and task update, over the device's recordings."""

import contextlib
import itertools
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from sim_npu import device as runtime
from sim_npu.device.refusals import UNJOINED
from sim_npu.device.streams.queues import Group, Pool
from sim_npu.errors import LaunchError, NpuError
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls.wrapping import warn
from sim_npu.torch_backend.internals import graphed
from sim_npu.torch_backend.refusals import (
    CAPTURE_SETTING,
    DEFAULT_STREAM,
    ERROR_MODE,
    UNFINISHED_GRAPH,
    UNUSED_UPDATE,
)
from sim_npu.torch_backend.runtime.generators import Generator
from sim_npu.torch_backend.runtime.graphs import Dispatching, Updatable
from sim_npu.verdict.callers import caller
from torch_npu.npu import memory, streams, super_kernels
from torch_npu.npu._contexts import Reusable
from torch_npu.npu.pools import check_capture
from torch_npu.npu.streams import Stream

_ERROR_MODES = ("global", "thread_local", "relaxed")


class _Handles(backend.State):
    lasting = True  # A handle that a program has kept must not come to name another's pool.

    def __init__(self) -> None:
        self.numbers = itertools.count(1)


class _Shared(backend.State):
    def __init__(self) -> None:
        self.pools: weakref.WeakValueDictionary[Any, Pool] = weakref.WeakValueDictionary()
        self.streams: dict[int, Stream] = {}


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(backend.state(_Handles).numbers)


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
        self._updatable: list[Updatable] | None = None
        self._pool: Any = None

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        if self._recording is not None:
            raise NpuError("This graph already holds a capture. Call reset(), or make another.")
        if capture_error_mode not in _ERROR_MODES:
            raise ERROR_MODE.error(f"capture_begin got capture_error_mode={capture_error_mode!r}")
        _check_settings()
        check_capture(pool)
        if backend.stream() is backend.device().default_stream:
            raise DEFAULT_STREAM.error("capture_begin: the default stream cannot be captured")
        self._recording = backend.stream().begin_capture(relaxed=capture_error_mode == "relaxed")
        if capture_error_mode == "global":
            self._recording.thread = None
        self._pool = pool or graph_pool_handle()
        pools = backend.state(_Shared).pools
        self._recording.pool = pools.setdefault(self._pool, self._recording.pool)
        self._updates = backend.device().stream()

    def capture_end(self) -> None:
        stream = backend.stream()
        backend.state(Dispatching).calls.pop(stream.recording, None)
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

    def register_generator_state(self, generator: torch.Generator) -> None:
        """A replay here moves on each generator that its capture drew from, registered or not."""
        if not isinstance(generator, Generator):
            raise TypeError(f'Expected a torch.Generator("npu") to register, got {generator!r}.')

    def replay(self) -> None:
        self._captured().replay()

    def super_kernel_optimize(self) -> None:
        """Fusing changes no result, so the graph stays as it is."""
        if (recording := self._recording) is None or recording.queues:
            got = "no capture" if recording is None else "a capture that has not ended"
            raise UNFINISHED_GRAPH.error(f"super_kernel_optimize: the graph holds {got}")
        super_kernels.check_closed(recording)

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
    kept, index = backend.state(_Shared).streams, backend.current()
    if index not in kept or kept[index].is_capturing():
        kept[index] = Stream()
    return kept[index]


class graph(Reusable):
    """Captures its block. It can be entered again once the graph has been reset."""

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Any = None,
        stream: Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        self.npu_graph, self.capture_error_mode = npu_graph, capture_error_mode
        self._pool, self._stream, self._dispatches = pool, stream, auto_dispatch_capture

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        npu_graph = self.npu_graph
        memory.empty_cache()
        with streams.stream(self._stream or _capture_stream()):
            npu_graph.capture_begin(self._pool, self.capture_error_mode)
            if self._dispatches:
                npu_graph._updatable = backend.state(Dispatching).calls[npu_graph._captured()] = []
            try:
                yield
            except BaseException:
                with contextlib.suppress(LaunchError):  # The block could not join its streams.
                    npu_graph.capture_end()
                raise
            npu_graph.capture_end()


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Any = None,
) -> Any:
    """Gives functions or modules whose forward and backward passes are each a replay."""
    pool = pool or graph_pool_handle()
    return graphed.maker()(callables, sample_args, num_warmup_iters, allow_unused_input, pool)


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
