"""Copies to, from and within the device, and the fills that can give memory back."""

import weakref
from typing import Any

import torch

from sim_npu.device import Stream
from sim_npu.device.sanitizer.lifetime import OVERWRITTEN, Reuse
from sim_npu.tensor import lazy
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.aten import fallback, support
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.tensors import memory, poison, transfers
from sim_npu.verdict.callers import caller


def fill(op: Any, tensor: torch.Tensor, *value: Any) -> torch.Tensor:
    """Clearing a large tensor gives its pages back, where the CPU's kernel would write them all."""
    large = lazy.is_worthwhile(tensor.nbytes) and memory.on_npu(tensor)
    if large and value and memory.on_npu(value[0]) and value[0].dim() == 0:
        return copy(value[0], tensor)
    if large and not any(map(memory.on_npu, value)) and (part := memory.buffer(tensor)):
        one = op(torch.empty((), dtype=tensor.dtype, device="cpu"), *value)
        if _clears(one, memory.alias(tensor)):

            def work() -> None:
                part.zero()
                memory.mark_written(part)

            backend.stream(tensor.device).submit(
                fallback.TorchWork(private.schema_of(op).name, work, writes=[part])
            )
            return tensor
    return fallback.run(op, tensor, *value)


def _clears(source: torch.Tensor, target: torch.Tensor) -> bool:
    """Whether this copy between host tensors leaves one large run of zero bytes."""
    if not lazy.is_worthwhile(target.nbytes) or target.is_neg():
        return False
    if memory.extent(target)[1:] != (target.nbytes, ()):
        return False
    if any(size > 1 and step for size, step in zip(source.shape, source.stride(), strict=True)):
        return False
    value = torch.empty(1, dtype=target.dtype, device="cpu").copy_(source[(0,) * source.dim()])
    return not value.view(torch.uint8).any()


class _Copy:
    """It holds aliases, and so no claim on the device's memory."""

    def __init__(self, source: torch.Tensor, target: torch.Tensor, stream: Stream) -> None:
        ends = source, target
        self.source, self.target = (memory.buffer(x) if memory.on_npu(x) else None for x in ends)
        self.out_of, self.into = (memory.alias(x) if memory.on_npu(x) else x.detach() for x in ends)
        self.name = " to ".join("device" if memory.on_npu(each) else "host" for each in ends)
        self.scheduler = stream.scheduler
        self.users = () if self.target else (target, private.base_of(target))

    def move(self) -> None:
        with torch.inference_mode():
            if self.target and _clears(self.out_of, self.into):
                self.target.zero()
            else:
                self.into.copy_(self.out_of)
            poison.mark(self.into, poison.of(self.out_of) if self.target else None, [self.out_of])

    def start(self) -> None:
        """As a task that the host has yet to wait for."""
        scheduler, run = self.scheduler, self.scheduler.running
        if (self.source and self.target) or scheduler.sanitizer.mode == "off":
            return self.move()
        with torch.inference_mode():
            if self.target:
                transfers.before_reading(scheduler, self.out_of, str(run), run.strand.clock)
                self.move()
                transfers.uploaded(scheduler, self.out_of, self.target)
            else:
                self._before_download(run)
                transfers.download(scheduler, self.into, self.out_of, self.users)

    def block(self, stream: Stream) -> None:
        sides, scheduler = (self.source, self.target), self.scheduler
        with scheduler.blocking_copy(self.name, self.into.nbytes, *sides, behind=stream.queue):
            # Behind a replay, only the work on these buffers is awaited: the update may come next.
            if not stream.defers and not stream.queue.entries:
                stream.synchronize()
            if self.target:
                name = f"A copy at {caller()}"
                transfers.before_reading(scheduler, self.out_of, name, scheduler.timeline.host)
            else:
                self._before_download(None)
            self.move()

    def _before_download(self, run: object) -> None:
        transfers.before_writing(self.into)
        origin = self.source and self.source.shadow.origin
        if isinstance(origin, Reuse) and poison.of(self.out_of) is not None:
            problem = (
                f"{run or f'A copy at {caller()}'} gives the host values that come from a tensor "
                f"allocated at {origin}"
            )
            self.scheduler.sanitizer.report([OVERWRITTEN.finding(problem)])


def copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    with private.no_subclass_functions():
        stream, *peers = (backend.stream(x.device) for x in (source, target) if memory.on_npu(x))
        if source.shape != target.shape:
            torch.empty(target.shape, device="meta").copy_(torch.empty(source.shape, device="meta"))
        if target.numel():
            _submit(_Copy(source, target, stream), stream, peers, non_blocking, source, target)
        return target


def _submit(
    job: _Copy, stream: Stream, peers: list[Stream], non_blocking: bool, *ends: torch.Tensor
) -> None:
    if peers:
        support.check_copy(*ends)
    if peers or (non_blocking and all(memory.on_npu(x) or x.is_pinned() for x in ends)):
        work = job.start
    elif job.source is None and _goes_by_value(job, stream):
        job.out_of, work = job.out_of.clone(), job.move
    else:
        return job.block(stream)
    reads, writes = ([side] if side else [] for side in (job.source, job.target))
    peers = [peer for peer in peers if peer is not stream]
    for peer in peers:  # A copy between devices is ordered with the work of both.
        stream.wait_stream(peer)
    task = fallback.TorchWork(job.name, work, reads=reads, writes=writes, kind="copy")
    task.host_result = None if job.target else weakref.ref(job.into.untyped_storage())
    stream.submit(task)
    for peer in peers:
        peer.wait_stream(stream)


def _goes_by_value(job: _Copy, stream: Stream) -> bool:
    """Host values are taken as they are now if the copy has to wait its turn.

    A scalar is passed by value, which is how `tensor[i] = 1` gets through a capture.
    """
    if stream.defers:
        return job.out_of.dim() == 0
    with stream.scheduler.lock:
        return job.target is not None and stream.queue.uses(job.target.root, reads=True)
