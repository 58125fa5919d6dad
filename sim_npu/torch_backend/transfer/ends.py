"""One end of a transfer, as tasks.

A transfer is on none of the program's streams, and blocks its thread. So it borrows a stream that
nothing else can wait for, and its thread waits for that when the bytes have moved.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sim_npu.device import Stream
from sim_npu.device.tasks.ordering import Clock
from sim_npu.device.tasks.task import MOVE, OVERWRITE, Demand, Operand, Task
from sim_npu.tensor.borrowed import BorrowedBuffer
from sim_npu.tensor.extent import Extent
from sim_npu.tensor.footprint import Footprint, merged
from sim_npu.tensor.shadow import Mark
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.tensors import transfers
from sim_npu.torch_backend.transfer.regions import Run


class _Streams(backend.State):
    def __init__(self) -> None:
        self._idle: dict[int, list[Stream]] = collections.defaultdict(list)

    def take(self, index: int) -> Stream:
        try:
            return self._idle[index].pop()
        except IndexError:
            stream = backend.device(index).stream()
            stream.queue.device_clock = {}  # Or synchronising the device would count as a wait.
            return stream

    def give_back(self, stream: Stream) -> None:
        self._idle[stream.queue.memory.index].append(stream)


def _footprint(runs: Sequence[Run], base: int) -> Footprint:
    starts, sizes = np.array([run[:2] for run in runs], np.int64).T
    return Footprint.of(*merged((starts - base, starts - base + sizes)))


def _operands(runs: Sequence[Run], role: int) -> list[Operand]:
    by_allocation: dict[Any, list[Run]] = collections.defaultdict(list)
    for run in runs:
        if run.place:
            by_allocation[run.place].append(run)
    return [Operand(at.owner, role, _footprint(x, at.start)) for at, x in by_allocation.items()]


def _mark_written(written: Operand) -> None:
    written.root.shadow.write_spans(*written.footprint.spans, Mark.WRITTEN)


class _Transfer(Task):
    """It moves nothing itself. Whole blocks are sent, so a source may have unwritten rows."""

    kind, stands_alone = "copy", True

    def __init__(self, title: str, place: str, runs: Sequence[Run], writes: bool) -> None:
        self.title, self.place, self._runs, self._writes = title, place, runs, writes
        self.operands = _operands(runs, OVERWRITE if writes else MOVE)

    def run(self, clock: Clock) -> None:
        """The host's memory matters only where a non-blocking copy is pending."""
        on_host = [run for run in self._runs if not run.place]
        for storage in transfers.storages() if on_host else ():
            start, size = storage.data_ptr(), storage.nbytes()
            if inside := [x for x in on_host if 0 <= x.start - start <= size - x.nbytes]:
                scheduler, rows = (
                    backend.first().default_stream.scheduler,
                    _footprint(inside, start),
                )
                transfers.kernel_used(scheduler, storage, rows, writes=self._writes)

    def pass_poison(self, operands: Sequence[Operand]) -> None:
        """Only its end can tell what it has written."""

    def demand(self) -> Demand:
        return Demand(bytes=sum(run.nbytes for run in self._runs))


class End:
    """The bytes move inside its block, which must then say what has `arrived` or is `lost`."""

    def __init__(self, title: str, place: str, runs: Sequence[Run], *, writes: bool) -> None:
        self._task, self._writes = _Transfer(title, place, runs, writes), writes
        owners = (each.root.owner.index for each in self._task.operands)
        self._streams = backend.state(_Streams)
        self._stream = self._streams.take(next(owners, 0))

    def __enter__(self) -> "End":
        try:
            self._stream.submit(self._task)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.synchronize()
        self._streams.give_back(self._stream)

    def arrived(self, runs: Sequence[Run]) -> None:
        self._settle(runs, _mark_written)

    def lost(self, runs: Sequence[Run]) -> None:
        self._settle(runs, self._spoil)

    def _settle(self, runs: Sequence[Run], mark: Callable[[Operand], None]) -> None:
        with self._stream.scheduler.lock:
            for each in _operands(runs, OVERWRITE) if self._writes else ():
                mark(each)
                if each.root.shared:
                    each.root.shared.publish(each)

    def _spoil(self, written: Operand) -> None:
        root, (starts, stops) = written.root, written.footprint.spans
        assert isinstance(root, BorrowedBuffer)
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            root.part(Extent(start, stop - start)).poison()
        made = root.shadow.allocated_at or "an unknown line"
        root.shadow.origin = f"{made} and spoiled by the transfer at {self._task.place}"
