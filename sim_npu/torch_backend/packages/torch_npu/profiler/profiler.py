"""The profiler, its schedule, and the handler that saves what it has recorded."""

import atexit
import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable, Iterable
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

import torch
from torch.profiler import ProfilerAction
from torch.profiler import schedule as _schedule  # `transfer_to_npu` replaces it with ours.

from sim_npu.device.tasks.activity import Activity
from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import absent, backend
from sim_npu.torch_backend.internals import profiling
from sim_npu.verdict.callers import caller
from torch_npu.profiler import _arguments as check
from torch_npu.profiler import _folders
from torch_npu.profiler._window import Window
from torch_npu.profiler.experimental_config import _check_export, _ExperimentalConfig

_ACTIONS = _NONE, _WARMUP, _RECORD, _SAVE = tuple(
    ProfilerAction[name] for name in ("NONE", "WARMUP", "RECORD", "RECORD_AND_SAVE")
)


class ProfilerActivity(StrEnum):
    CPU = "CPU"
    NPU = "NPU"


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


def schedule(
    wait: int,
    active: int,
    warmup: int = 0,
    repeat: int = 0,
    skip_first: int = 0,
    skip_first_wait: int = 0,
) -> Callable[[int], ProfilerAction]:
    """PyTorch's own, whose arguments are in another order."""
    steps = {"wait": wait, "active": active, "warmup": warmup, "repeat": repeat}
    steps |= {"skip_first": skip_first, "skip_first_wait": skip_first_wait}
    for name, value in steps.items():
        steps[name] = check.count("schedule", name, value, least=int(name == "active"))
    return _schedule(**steps)


class _Profilers(backend.State):
    lasting = True  # PyTorch's profiler runs on when the device is replaced.

    def __init__(self) -> None:
        self.started_at: str | None = None
        """Where the one that is running was started."""


class profile:
    """It never waits for the device, so it hides no race."""

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[["profile"], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: _ExperimentalConfig | None = None,
        use_cuda: bool | None = None,
    ) -> None:
        call, config = "profile", experimental_config
        host = {"record_shapes": record_shapes, "with_stack": with_stack}
        host |= {"with_flops": with_flops, "with_modules": with_modules}
        self._host = {name: check.flag(call, name, value) for name, value in host.items()}
        self._memory = check.flag(call, "profile_memory", profile_memory)
        check.flag(call, "use_cuda", use_cuda)
        is_config = isinstance(config, _ExperimentalConfig | None)
        check.expect(is_config, call, "experimental_config", "an _ExperimentalConfig", config)
        self._config = config if is_config and config else _ExperimentalConfig()
        given = map(_activity, check.listed(call, "activities", activities))
        chosen = check.members(call, "activities", given, ProfilerActivity)
        self.activities = chosen or supported_activities()
        self.schedule = _function("schedule", schedule)
        self.on_trace_ready = _function("on_trace_ready", on_trace_ready)
        self.step_num, self.current_action = 0, _NONE
        self._metadata: dict[str, Any] = {}
        self._is_running = False
        self._recording, self._step = contextlib.ExitStack(), contextlib.ExitStack()
        self._open: Window | None = None
        self._last: Window | None = None
        self._thread: int | None = None
        """The one on which PyTorch's profiler runs, if it does."""

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        profilers = backend.state(_Profilers)
        if profilers.started_at is not None:
            other = f"the profiler that was started at {profilers.started_at}"
            return check.warn(f"profile.start: {other} is still running")
        self._enter(self._action(self.step_num))
        self._is_running, profilers.started_at = True, caller()
        atexit.register(self._stop_at_exit, os.getpid())

    def step(self) -> None:
        if self._is_running:
            action = self._action(self.step_num + 1)
            saves = self.current_action is _SAVE
            self._leave("step", closes=saves or action not in (_RECORD, _SAVE))
            self.step_num += 1
            if saves:
                self._hand_over()
            if self._is_running:  # The handler may have stopped it.
                self._enter(action)

    def stop(self) -> None:
        if self._is_running:
            was_recording = self._open is not None
            self._check_thread("stop")
            atexit.unregister(self._stop_at_exit)
            self._is_running, backend.state(_Profilers).started_at = False, None
            self._leave("stop", closes=True)
            if was_recording:
                self._hand_over()

    def _stop_at_exit(self, process: int) -> None:
        """A forked child leaves the recording to its parent."""
        if os.getpid() == process and self._thread in (None, threading.get_ident()):
            self.stop()

    def _action(self, step: int) -> ProfilerAction:
        action = self.schedule(step) if self.schedule else _RECORD
        wanted = f"a ProfilerAction for step {step}"
        is_valid = check.expect(action in _ACTIONS, "profile", "schedule", wanted, action)
        return action if is_valid else _NONE

    def _wants(self, activity: Activity) -> bool:
        if activity.kind == "mark":
            return self._config._takes_marks(activity.details["domain"])
        if activity.kind == "memory":
            return self._memory
        return activity.kind == "finding" or ProfilerActivity.NPU in self.activities

    def _enter(self, action: ProfilerAction) -> None:
        """Begins a step."""
        if action in (_RECORD, _SAVE) and not self._open:
            window = Window(self._wants, self._metadata)
            if ProfilerActivity.CPU in self.activities and profiling.is_on():
                check.warn("profile cannot record the host, as PyTorch's own profiler is running")
            elif ProfilerActivity.CPU in self.activities:
                self._recording.enter_context(window.with_host(**self._host))
                self._thread = threading.get_ident()
            self._recording.enter_context(backend.first().observe(window))
            self._open = window
        self.current_action = action
        if self._thread and self.schedule:
            name = f"ProfilerStep#{self.step_num}"
            self._step.enter_context(torch.profiler.record_function(name))

    def _leave(self, call: str, *, closes: bool) -> None:
        """Ends a step."""
        if closes:
            self._check_thread(call)
        self._step.close()
        if closes and self._open:
            self._last, self._open, self._thread = self._open, None, None
            self.current_action = _NONE
            self._recording.close()

    def _check_thread(self, call: str) -> None:
        if self._thread not in (None, threading.get_ident()):
            raise UnsupportedError(
                f"profile.{call}: a recording of the host that another thread began cannot be "
                "ended here. Use one thread for both, or leave out ProfilerActivity.CPU."
            )

    def _hand_over(self) -> None:
        if self.on_trace_ready:
            self.on_trace_ready(self)

    def _recorded(self, call: str) -> Window | None:
        if self._last is None:
            check.warn(
                f"{call}: no recording has ended yet. Call it after stop() or from "
                "on_trace_ready, and see that the schedule reaches an active step"
            )
        return self._last

    def export_chrome_trace(self, output_path: str | Path) -> None:
        """Writes the latest recording."""
        call = "export_chrome_trace"
        if (path := _path(call, "output_path", output_path)) and (window := self._recorded(call)):
            holds = _folders.can_be_made(path.parent) and not path.is_dir()
            if check.expect(holds, call, "output_path", "a file that can be written", str(path)):
                path.parent.mkdir(parents=True, exist_ok=True)
                window.save(path)

    def add_metadata(self, key: str, value: str) -> None:
        call, holds = "add_metadata", isinstance(value, str)
        if check.text(call, "key", key) and check.expect(holds, call, "value", "a string", value):
            self._metadata[key] = value

    def add_metadata_json(self, key: str, value: str) -> None:
        call = "add_metadata_json"
        try:
            json.dumps(parsed := json.loads(value), allow_nan=False)
        except (TypeError, ValueError):
            check.expect(False, call, "value", "a string of JSON", value)
        else:
            if check.text(call, "key", key):
                self._metadata[key] = parsed

    export_stacks = absent.function(
        "torch_npu.profiler.profile.export_stacks", "With with_stack, the trace has the stacks."
    )
    export_memory_timeline = absent.function(
        "torch_npu.profiler.profile.export_memory_timeline",
        "With profile_memory, the trace has the memory in use.",
    )


def _activity(value: Any) -> Any:
    """Programs that were written for CUDA pass PyTorch's own."""
    own = torch.profiler.ProfilerActivity
    names = {own.CPU: "CPU", own.PrivateUse1: "NPU"}
    return names.get(value, value) if isinstance(value, own) else value


def _function(name: str, value: Any) -> Any:
    holds = value is None or callable(value)
    return value if check.expect(holds, "profile", name, "a function", value) else None


def _path(call: str, name: str, value: Any) -> Path | None:
    holds = check.expect(
        value and isinstance(value, str | os.PathLike), call, name, "a path", value
    )
    return Path(value).expanduser().absolute() if holds else None


def tensorboard_trace_handler(
    dir_name: str | Path | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[profile], None]:
    """Analysis is only a copy here, so it is done at once even with `async_mode`."""
    call, work = "tensorboard_trace_handler", os.environ.get("ASCEND_WORK_PATH")
    analyse_flag = check.flag(call, "analyse_flag", analyse_flag, default=True)
    check.flag(call, "async_mode", async_mode)
    parent = _path(call, "dir_name", dir_name or (Path(work, "profiling_data") if work else "."))
    wanted = "a folder that can be written to or made"
    if parent and not check.expect(
        _folders.can_be_made(parent), call, "dir_name", wanted, str(parent)
    ):
        parent = None
    if worker_name is not None:
        holds = isinstance(worker_name, str) and not {"/", "\0"} & set(worker_name)
        holds = holds and len(os.fsencode(worker_name)) <= _folders.LONGEST_WORKER
        wanted = f"a name of at most {_folders.LONGEST_WORKER} bytes, without a slash"
        if not check.expect(holds, call, "worker_name", wanted, worker_name):
            worker_name = None

    def handler(profiler: profile) -> None:
        holds = isinstance(profiler, profile)
        check.expect(holds, call, "profiler", "a torch_npu.profiler.profile", profiler)
        if holds and parent and (window := profiler._recorded(call)):
            worker = worker_name or f"{socket.gethostname()}_{os.getpid()}"
            folder = _folders.write(parent, worker, window, profiler._metadata)
            if analyse_flag:
                _folders.analyse(folder)

    return handler


def analyse(
    profiler_path: str | Path, max_process_number: int = 1, export_type: str | None = None
) -> None:
    """Writes the output of one recording's folder, or of each that is in this one."""
    call = "analyse"
    if not (path := _path(call, "profiler_path", profiler_path)):
        return
    check.count(call, "max_process_number", max_process_number, least=1)
    _check_export(call, export_type)
    is_one = path.is_dir() and (path.name.endswith(_folders.SUFFIX) or _folders.is_ours(path))
    folders = [path] if is_one else sorted(path.glob(f"*{_folders.SUFFIX}/"))
    wanted = f"a folder *{_folders.SUFFIX}, or one that holds some"
    check.expect(folders, call, "profiler_path", wanted, str(path))
    for folder in folders:
        if not _folders.is_ours(folder):
            raise UnsupportedError(
                f"{call}: {folder} was not recorded by sim-npu, and a real device's raw data is "
                "not modelled. Analyse it where it was recorded."
            )
        _folders.analyse(folder)
