"""The calls of a captured graph that `NPUGraph.update` can launch again with other arguments."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from sim_npu.device import Event, Recording
from sim_npu.device.streams.queues import Group
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private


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
    kept.given = arguments.given | private.typed_keywords()
    kept.out = getattr(kept, "out", None) if results is None else results
    calls.append(Updatable(function, kept, group, event))
    return results
