"""The calls of a captured graph that `NPUGraph.update` can launch again with other arguments."""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from sim_npu.device import Event, Recording
from sim_npu.device.streams.scheduler import Group
from sim_npu.torch_backend import backend

_CALLS = {type(op).__call__.__code__ for op in (torch.ops.aten.add, torch.ops.aten.add.Tensor)}


@dataclass
class Updatable:
    function: Callable[[SimpleNamespace], Any]
    arguments: SimpleNamespace
    group: Group
    event: Event


class Dispatching(backend.State):
    def __init__(self) -> None:
        self.calls: dict[Recording | None, list[Updatable]] = {}
        """For each capture in progress that gives its attention calls an event and a group."""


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
    calls = backend.state(Dispatching).calls.get(stream.recording) if stream.recording else None
    if calls is None:
        return function(arguments)
    event = Event(external=True)
    event.wait(stream)
    with stream.group() as group:
        results = function(arguments)
    kept = copy.copy(arguments)
    kept.given = arguments.given | _typed_keywords()
    kept.out = getattr(kept, "out", None) if results is None else results
    calls.append(Updatable(function, kept, group, event))
    return results
