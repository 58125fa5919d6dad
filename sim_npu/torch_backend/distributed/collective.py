"""One collective on the device's streams: it starts on its group's, and a wait joins the caller's.

Starting never blocks. Waiting blocks the host until the other ranks have started it too.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from sim_npu.device import Event, Stream
from sim_npu.device.tasks import work
from sim_npu.device.tasks.task import Work
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.distributed.agreement import Intent
from sim_npu.torch_backend.distributed.link import Job, Lane, Link, Move
from sim_npu.torch_backend.tensors import memory

_pending: dict["Collective", None] = {}
"""Those that nothing has waited for, oldest first."""


class _Run:
    """The two tasks of a collective, which a replay runs again."""

    def __init__(
        self, link: Any, lane: Lane, intent: Intent, move: Move, writes: list[Any]
    ) -> None:
        self.link, self.lane, self.intent, self.move, self.writes = link, lane, intent, move, writes
        self.scheduler = backend.stream().scheduler
        self.job: Job | None = None

    def start(self) -> None:
        if isinstance(self.link, Link):
            self.job = self.link.start(self.lane, self.intent, self.move)
            # Another rank's host can now wait for all that came before, and tell ours.
            self.scheduler.settle(self.scheduler.running.strand.clock)
        else:
            with torch.inference_mode():
                self.move(self.link, 0)

    def finish(self) -> None:
        job, self.job = self.job, None
        findings = self.link.finish(job) if job else []
        for buffer in self.writes:
            if any(finding.severity == "error" for finding in findings):
                buffer.poison()
            else:
                memory.mark_written(buffer)
        if job:
            self.link.raise_for(job)


class Collective(dist.Work):
    def __init__(
        self,
        link: Link | None,
        lane: Lane,
        stream: Stream,
        intent: Intent,
        move: Move,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
    ) -> None:
        super().__init__()
        reads, writes = ([b for x in side if (b := memory.buffer(x))] for side in (inputs, outputs))
        self._run, self._stream = _Run(link, lane, intent, move, writes), stream
        self._outputs, self._device = list(outputs), backend.current()
        self._name, current = f"{intent.call} at {intent.place}", backend.stream()
        for each in [each for each in _pending if each._is_delivered()]:
            each._finish()
        if stream is not current:
            stream.wait_stream(current)
            for tensor in (*inputs, *outputs):
                memory.record_stream(tensor, stream)
        self._recording = stream.recording
        share = min(
            filter(None, (sum(x.nbytes for x in side) for side in (inputs, outputs))), default=0
        )
        demand = work.collective(intent.call, len(link.ranks) if link else 1, share)
        task = Work(intent.call, self._run.start, reads=reads, writes=writes, demand=demand)
        task.place = intent.place
        stream.submit(task)
        self._started, _pending[self] = Event._untimed(), None
        self._started.record(stream)
        if self._recording:
            self._recording.at_end.append(lambda: _pending.pop(self, None))

    def _is_delivered(self) -> bool:
        """Whether it is a send that has ended, and so is no longer worth keeping."""
        job = self._run.job
        return self._run.intent.call == "send" and job is not None and job.findings.done()

    def _finish(self) -> None:
        """Ends it, and those before it on its stream."""
        for each in [*_pending] if self in _pending else ():
            if each._stream is self._stream:
                del _pending[each]
                name = f"end of {each._name}"
                each._stream.submit(Work(name, each._run.finish, kind="event"))
            if each is self:
                break

    def wait(self, timeout: Any = None) -> bool:
        """A send has been copied, so it need not hold the host until it is received."""
        if self._recording or self._run.intent.call != "send":
            self._finish()
        if (current := backend.stream(self._device)) is not self._stream:
            if self._stream.queue.entries:  # It is held back, so its end has yet to run.
                current.wait_stream(self._stream)
            else:
                current.wait_event(self._started)
        return True

    def is_completed(self) -> bool:
        job = self._run.job
        if self in _pending and not (job.findings.done() if job else self._run.link is None):
            return False
        self._finish()
        self._started.synchronize()
        return True

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        self.wait()
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(self._outputs)
        return future


def finish_all() -> None:
    for each in [each for each in _pending if not each._recording]:
        each._finish()


def forget(link: Link | None) -> None:
    for each in [each for each in _pending if each._run.link is link]:
        del _pending[each]
