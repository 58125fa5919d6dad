"""One collective on the device's streams: it starts on its group's, and a wait joins the caller's.

Starting does not block the host, and waiting does, until the other ranks have started it too. A
send is copied instead, and holds the host back only at a synchronisation or a call that follows it.
"""

import datetime
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from sim_npu.device import Event, Stream
from sim_npu.device.streams.scheduler import Scheduler
from sim_npu.device.tasks import work
from sim_npu.device.tasks.ordering import Clock
from sim_npu.device.tasks.task import MOVE, READ, WRITE, Demand, Operand, Task, Work
from sim_npu.errors import Finding
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.distributed.agreement import Intent
from sim_npu.torch_backend.distributed.link import Job, Lane, Link, Pause
from sim_npu.torch_backend.distributed.marks import Marks
from sim_npu.torch_backend.distributed.moves import Move
from sim_npu.torch_backend.tensors import memory


class _Flight:
    """A run between its start and its end, during which the scheduler holds it as `unawaited`."""

    def __init__(self, task: "_Task", link: Link, job: Job) -> None:
        self.task, self.link, self.job = task, link, job
        self.is_send, self.thread = job.intent.call == "send", threading.get_ident()
        self._has_ended = False

    def __call__(self) -> list[Finding]:
        """The host has synchronised with its stream. Other threads may use the device meanwhile."""
        self.end(partial(threading.Condition(self.task.scheduler.lock).wait, 0.001))
        return []

    def land(self) -> None:
        """Ends it, and those before it in its lane."""
        scheduler = self.task.scheduler
        self.link.wait(self.job)
        with scheduler.lock:
            lane = _flights(scheduler, self.link, self.job.lane)
            for each in [*(x for x in lane if x.job.number < self.job.number), self]:
                scheduler.unawaited.pop(each, None)
                each.end()

    def end(self, pause: Pause | None = None) -> None:
        has_moved = self.link.finish(self.job, pause)
        if self._has_ended:
            return
        self._has_ended = True
        if self.task.flight is self:
            self.task.flight = None
        if has_moved:
            self.job.marks.write()
        else:
            for each in self.task.operands:
                if each.role & WRITE:
                    each.buffer.poison()
        for each in self.task.operands:
            if each.root.shared and each.role & WRITE:  # Its bytes came after its task had run.
                each.root.shared.publish(each)
        self.link.raise_for(self.job)


def _flights(scheduler: Scheduler, link: Link | None = None, lane: Any = None) -> list[_Flight]:
    """Oldest first."""
    flights = [each for each in list(scheduler.unawaited) if isinstance(each, _Flight)]
    return [x for x in flights if link in (None, x.link) and lane in (None, x.job.lane)]


def complete_earlier(scheduler: Scheduler, clock: Clock) -> None:
    """Another rank's host can now wait for the copies that came before, and tell ours."""
    before = [item for item in scheduler.unawaited.items() if not isinstance(item[0], _Flight)]
    scheduler.complete(x for x, epoch in before if scheduler.timeline.precedes(epoch, clock))


class _Task(Task):
    stands_alone = True

    def __init__(self, link: Link | None, lane: Lane, intent: Intent, move: Move) -> None:
        self.title, self.place = intent.call, intent.place
        self.scheduler = backend.stream().scheduler
        self._link, self._lane, self.intent = link, lane, intent
        roles = {id(x): (x, READ if move.op else MOVE) for x in move.reads.values()}
        for x in move.outputs.values():
            roles[id(x)] = x, WRITE | roles.get(id(x), (x, 0))[1]
        self.operands = [Operand(b, role) for x, role in roles.values() if (b := memory.buffer(x))]
        self._move = move.map(memory.alias)
        self.flight: _Flight | None = None

    def demand(self) -> Demand:
        move = self._move
        sides = (sum(x.nbytes for x in side.values()) for side in (move.sends, move.receives))
        return work.collective(self.intent.call, move.size, min(filter(None, sides), default=0))

    def run(self, clock: Clock) -> None:
        move, link, scheduler = self._move, self._link, self.scheduler
        earlier = _flights(scheduler, link, self._lane) if link else []
        marks = Marks(move, [each.job.marks for each in earlier])
        if link is None:
            with torch.inference_mode():
                move.run(None, 0)
                marks.carry(None, 0, {0: origin} if (origin := marks.origin()) else {})
            return marks.write()
        if self.intent.call == "send":
            move = move.map(torch.clone)
        self.flight = _Flight(self, link, link.start(self._lane, self.intent, move, marks))
        scheduler.unawaited[self.flight] = scheduler.running.epoch
        complete_earlier(scheduler, clock)

    def pass_poison(self, operands: Sequence[Operand]) -> None:
        """Its `Marks` do, since the poison may be another rank's."""

    def end(self) -> None:
        if self.flight:
            self.flight.land()


def _await_sends(current: Stream, link: Link | None, lane: Lane) -> None:
    """Those that the stream has waited for must be received before another call can start."""
    scheduler, thread = current.scheduler, threading.get_ident()
    for each in _flights(scheduler):
        if each.is_send and (epoch := scheduler.unawaited.get(each)):
            queued = each.link is link and each.job.lane == lane
            held = each.thread == thread and not (queued or current.recording)
            if each.job.moved.done() or (
                held and scheduler.timeline.precedes(epoch, current.queue.clock)
            ):
                each.land()


class Collective(dist.Work):
    def __init__(
        self, link: Link | None, lane: Lane, stream: Stream, intent: Intent, move: Move
    ) -> None:
        super().__init__()
        self._task, self._stream = _Task(link, lane, intent, move), stream
        self._outputs, self._device = list(move.outputs.values()), backend.current()
        _await_sends(current := backend.stream(), link, lane)
        if stream is not current:
            stream.wait_stream(current)
            for tensor in (*move.reads.values(), *self._outputs):
                memory.record_stream(tensor, stream)
        self._captured, self._started = stream.recording is not None, Event._untimed()
        stream.submit(self._task)
        self._started.record(stream)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """After a `timeout` it is still running, and can be waited for again."""
        task, flight = self._task, None if self._captured else self._task.flight
        seconds = timeout.total_seconds() if timeout else 0
        if flight and seconds > 0 and not flight.link.wait(flight.job, seconds):
            raise dist.DistBackendError(
                f"{task.intent} on {flight.link.name} timed out: it has not ended after "
                f"{seconds:g} s. Another rank is late, or does not make this call."
            )
        if flight and not flight.is_send:
            flight.land()
        late = not flight and (self._captured or bool(self._stream.queue.entries))
        if late:  # Its start has yet to run.
            self._stream.submit(Work(f"end of {task.title}", task.end, kind="event"))
        if (current := backend.stream(self._device)) is not self._stream:
            if late and not self._captured:
                current.wait_stream(self._stream)
            else:
                current.wait_event(self._started)
        return True

    def is_completed(self) -> bool:
        flight = self._task.flight
        return (not flight or flight.job.moved.done()) and self._started.query()

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        self.wait()
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(self._outputs)
        return future


def close(link: Link) -> None:
    """Ends what is still in flight on it, so that no later synchronisation waits for that."""
    schedulers = {each.default_stream.scheduler for each in list(backend.active.devices.values())}
    flights = [x for scheduler in schedulers for x in _flights(scheduler, link)]
    for each in flights:
        each.task.scheduler.unawaited.pop(each, None)
    link.close()
    for each in flights:
        if each.job.moved.done() and not each.job.moved.exception():
            each.end()
