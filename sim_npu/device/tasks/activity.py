"""What a device does, as those who watch it see it. Traces and dumps are observers."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["launch", "copy", "event", "sync", "memory", "finding", "mark"]


@dataclass
class Activity:
    """One thing that happened. Times are `time.perf_counter_ns` on this machine."""

    kind: Kind
    name: str
    stream: int | None = None
    """The stream's id, or `None` for the host, which is then blocked."""
    details: dict[str, Any] = field(default_factory=dict)
    task: Any = None
    """The task, for work on a stream. Do not keep it: it holds its buffers."""
    start: int = 0
    end: int = 0
    error: BaseException | None = None
    order: Any = None
    """What it came after: a task's `Run`, for the host the `Timeline`, or a mark's `Queue`."""


class Observer:
    """Told of each activity before and after it."""

    def before(self, activity: Activity) -> None:
        pass

    def after(self, activity: Activity) -> None:
        pass


class Observers:
    def __init__(self) -> None:
        self.all: tuple[Observer, ...] = ()

    @contextlib.contextmanager
    def including(self, observer: Observer) -> Iterator[None]:
        self.all += (observer,)
        try:
            yield
        finally:
            self.all = tuple(each for each in self.all if each is not observer)

    def watching(
        self,
        kind: Kind,
        name: str,
        stream: int | None = None,
        task: Any = None,
        order: Any = None,
        **details: Any,
    ) -> contextlib.AbstractContextManager[None]:
        """Makes the block an activity. With no observers it costs next to nothing."""
        if not self.all:
            return contextlib.nullcontext()
        return self._span(Activity(kind, name, stream, details, task, order=order), self.all)

    @staticmethod
    @contextlib.contextmanager
    def _span(activity: Activity, observers: tuple[Observer, ...]) -> Iterator[None]:
        for observer in observers:
            observer.before(activity)
        activity.start = time.perf_counter_ns()
        try:
            yield
            for operand in activity.task.operands if activity.task else ():
                operand.buffer.wait()  # JAX is asynchronous, and the span should cover the work.
        except BaseException as error:
            activity.error = error
            raise
        finally:
            activity.end = time.perf_counter_ns()
            for observer in observers:
                observer.after(activity)
