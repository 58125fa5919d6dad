"""Copies to, from and within the device."""

import weakref

import torch

from sim_npu.device import Stream
from sim_npu.device.sanitizer.operands import OVERWRITTEN, Reuse
from sim_npu.device.tasks.copy import Copy
from sim_npu.device.tasks.ordering import Clock, Run
from sim_npu.tensor import lazy
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private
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
        self.out_of, self.source = (source.detach(), None) if source.is_cpu else memory.view(source)
        self.into, self.target = (target.detach(), None) if target.is_cpu else memory.view(target)
        super().__init__(target.nbytes, self.source, self.target)
        self._scheduler = stream.scheduler
        self._users = () if self.target else (target, private.base_of(target))

    def run(self, clock: Clock) -> None:
        scheduler, run = self._scheduler, self._scheduler.running
        pends = not self.is_awaited and scheduler.sanitizer.checks
        with torch.inference_mode():
            if not self.target:
                return self._download(run, pends)
            if not self.source:
                transfers.before_reading(self.out_of, run)
            if clears(self.out_of, self.into):
                self.target.zero()
            else:
                self.into.copy_(self.out_of)
            if pends and not self.source:
                transfers.uploaded(scheduler, self.out_of, self.target)

    def _download(self, run: Run, pends: bool) -> None:
        transfers.before_writing(self.into, run)
        origin = self.out_of.root.shadow.origin
        if isinstance(origin, Reuse) and self.operands[0].holds_poison():
            problem = f"{run} gives the host values that come from a tensor allocated at {origin}"
            self._scheduler.sanitizer.report([OVERWRITTEN.finding(problem)])
        if pends:
            transfers.download(self._scheduler, self.into, self.out_of)
            for each in self._users:
                awaited.watch(each)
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
        return stream.scheduler.run_blocking(task, stream.queue)
    stream.submit(task)
