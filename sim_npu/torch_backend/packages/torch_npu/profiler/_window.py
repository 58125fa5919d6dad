"""One stretch of recorded steps: the devices' trace, joined with PyTorch's profile of the host."""

import contextlib
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from sim_npu.device.tasks.activity import Activity
from sim_npu.device.timing.trace import Event, Trace
from sim_npu.torch_backend import backend

_HOST = "PyTorch on this machine"
_OPERATORS, _PYTHON = ("cpu_op", "user_annotation"), "python_function"


class Window(Trace):
    """A trace of only the activities that are `wanted`."""

    def __init__(self, wanted: Callable[[Activity], bool], metadata: dict[str, Any]) -> None:
        super().__init__(backend.first().chip, None)
        self._wanted, self._metadata = wanted, metadata
        for index, device in sorted(backend.active.devices.items()):
            held = {"in_use": device.memory.in_use, "device": index}
            self.after(Activity("memory", "", details=held, end=time.perf_counter_ns()))

    def before(self, activity: Activity) -> None:
        if self._wanted(activity):
            super().before(activity)

    def after(self, activity: Activity) -> None:
        if self._wanted(activity):
            super().after(activity)

    @contextlib.contextmanager
    def with_host(self, *, with_stack: bool, with_modules: bool, **options: Any) -> Iterator[None]:
        """Adds the block's operators and ranges. Modules are found among Python's own calls."""
        traced = with_stack or with_modules
        with torch.autograd.profiler.profile(with_stack=traced, **options) as host:
            yield

        def is_kept(event: Event) -> bool:
            if event.get("cat") == _PYTHON:
                return with_stack or event["name"].startswith("nn.Module: ")
            return event.get("cat") in _OPERATORS

        with tempfile.TemporaryDirectory() as folder:
            host.export_chrome_trace(str(path := Path(folder, "host.json")))
            document = json.loads(path.read_text(errors="replace"), strict=False)
        origin = document.get("baseTimeNanoseconds", 0) - time.time_ns() + time.perf_counter_ns()
        for event in sorted(filter(is_kept, document["traceEvents"]), key=lambda x: x["ts"]):
            when = origin + round(1e3 * event["ts"])
            self._include(_HOST, f"thread {event['tid']}", event | {"ts": when})
