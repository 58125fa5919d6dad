"""Copies to, from and within the device."""

import weakref

import torch

from sim_npu.device import Stream
from sim_npu.device.sanitizer.operands import OVERWRITTEN, Reuse
from sim_npu.device.sanitizer.sleeping import DISCARDED, Dummy
from sim_npu.device.tasks.copy import Copy
from sim_npu.device.tasks.ordering import NEVER, Clock, Run, Strand
from sim_npu.tensor import lazy
from sim_npu.tensor.borrowed import BorrowedBuffer
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private, threads
from sim_npu.torch_backend.tensors import awaited, memory, poison, transfers


def clears(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Whether this copy between host tensors leaves one large run of zero bytes."""
    if not lazy.is_worthwhile(target.nbytes) or target.is_neg():
        return False
    if memory.extent(target)[1:] != (target.nbytes, ()):
        return False
    if any(size > 1 and step for size, step in zip(source.shape, source.stride(), strict=True)):
        return False
    value = torch.empty(1, dtype=target.dtype, device="cpu").copy_(source[(0,) * source.dim()])
    return not value.view(torch.uint8).any()


class _Copy(Copy):
    """It holds aliases, and so no claim on the device's memory."""

    is_awaited = True
    """Whether the host is done with its own side when the call returns."""

    def __init__(self, source: torch.Tensor, target: torch.Tensor, stream: Stream) -> None:
        view = memory.shared_view
        self.out_of, self.source = (source.detach(), None) if source.is_cpu else view(source)
        self.into, self.target = (target.detach(), None) if target.is_cpu else view(target)
        super().__init__(target.nbytes, self.source, self.target)
        self._scheduler = stream.scheduler
        self._users = () if self.target else (target, private.base_of(target))
        self._waiting: list[transfers.Download] = []

    def held_back(self, queue: Strand) -> None:
        """A source may still be refilled, since whatever lets the copy start comes after that."""
        if not self.target and self._scheduler.sanitizer.checks:
            run = Run(self.title, self.place, NEVER, queue, queue, None, 0)
            self._waiting.append(transfers.Download(self._scheduler, run, self.into))
            awaited.watch(*self._users)

    def run(self, clock: Clock) -> None:
        pends = not self.is_awaited and self._scheduler.sanitizer.checks
        try:
            with private.inference():
                if self.target:
                    self._write(self.target, pends)
                else:
                    self._download(self._scheduler.running, pends)
        finally:
            if self._waiting:
                self._waiting.pop(0).forget()

    def _write(self, target: BorrowedBuffer, pends: bool) -> None:
        if not self.source:
            transfers.before_reading(self.out_of, self._scheduler.running)
        if target.nbytes in threads.MODEST:
            threads.alone(self.into.copy_, self.out_of)
        elif clears(self.out_of, self.into):
            target.zero()
        else:
            self.into.copy_(self.out_of)
        if pends:
            transfers.uploaded(self._scheduler, self.out_of, target)

    def _download(self, run: Run, pends: bool) -> None:
        transfers.before_writing(self.into, run)
        origin = self.out_of.root.shadow.origin
        if isinstance(origin, Reuse | Dummy) and self.operands[0].holds_poison():
            problem = f"{run} gives the host values that come from a tensor allocated at {origin}"
            check = OVERWRITTEN if isinstance(origin, Reuse) else DISCARDED
            self._scheduler.sanitizer.report([check.finding(problem)])
        if pends:
            transfers.download(self._scheduler, self.into, self.out_of)
            awaited.watch(*self._users)
        else:
            with transfers.changing(self.into):
                self.into.copy_(self.out_of)

    def pass_poison(self, operands: object) -> None:
        if self.target:
            poison.mark(self.into, poison.of(self.out_of), [self.out_of])


def copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool) -> None:
    stream = backend.stream(target.device if source.is_cpu else source.device)
    task = _Copy(source, target, stream)
    if task.source and task.target:
        if source.device == target.device:
            return stream.submit(task)
        stream.wait_stream(peer := backend.stream(target.device))  # It is ordered with both.
        stream.submit(task)
        return peer.wait_stream(stream)
    if non_blocking and (target if task.source else source).is_pinned():
        task.is_awaited = False
        task.host_result = None if task.target else weakref.ref(target.untyped_storage())
    elif task.target and not source.dim() and (stream.defers or stream.queue.entries):
        task.out_of = source.clone()  # It goes by value, so `tensor[i] = 1` can be captured.
    else:
        if backend.active.sync_debug and (task.source or source.dim()):
            backend.announce_wait("a blocking copy")
        return stream.scheduler.run_blocking(task, stream.queue)
    stream.submit(task)
