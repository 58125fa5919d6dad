"""A batch of copies by address, as one task. It moves raw bytes, and their marks with them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from sim_npu.device import Stream
from sim_npu.device.sanitizer.operands import OVERWRITTEN, Reuse
from sim_npu.device.streams.queues import Queue
from sim_npu.device.tasks.copy import Copy
from sim_npu.device.tasks.ordering import NEVER, Clock, Run, Strand
from sim_npu.errors import Finding, LaunchError, SanitizerError
from sim_npu.tensor.footprint import merged
from sim_npu.tensor.shadow import Mark
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.refusals import CAPTURED_PAGEABLE, OVERLAP, REFUSED_COPY
from sim_npu.torch_backend.tensors import transfers
from sim_npu.torch_backend.tensors.raw import access, pending
from sim_npu.torch_backend.tensors.raw.holders import Holders
from sim_npu.torch_backend.tensors.raw.marks import HostMarks, Runs
from sim_npu.torch_backend.tensors.raw.sides import OnDevice, OnHost, Side

VAST, _LONG_RUN = 256 << 20, 1 << 20
"""A copy of so many bytes takes host memory only for its data: it skips zeros that are already
there, and long runs of poison."""


class Direction(NamedTuple):
    from_device: bool
    to_device: bool


TO_DEVICE, TO_HOST = Direction(False, True), Direction(True, False)
WITHIN_DEVICE, WITHIN_HOST = Direction(True, True), Direction(False, False)


def report(refusal: LaunchError) -> None:
    problem = str(refusal).removesuffix(".")
    backend.device().sanitizer.report([REFUSED_COPY.finding(problem)])


@contextlib.contextmanager
def refusals_reported() -> Iterator[None]:
    """Makes a refusal a finding too, which lasts when the caller catches it."""
    try:
        yield
    except LaunchError as refusal:
        with contextlib.suppress(SanitizerError):
            report(refusal)
        raise


def _check_overlaps(source: Side, target: Side) -> None:
    order = np.argsort(target.starts)
    if len(clash := np.flatnonzero(target.starts[order[1:]] < target.stops[order[:-1]])):
        raise target.wrong(OVERLAP, order[clash[0] + 1], "overlaps another destination")
    starts, stops = merged((source.starts, source.stops))
    read = stops.searchsorted(target.starts, "right") < starts.searchsorted(target.stops)
    if read.any():
        raise target.wrong(OVERLAP, int(read.argmax()), "overlaps a source")


def _deliver(targets: np.ndarray, kept: np.ndarray, sizes: np.ndarray, runs: Runs) -> None:
    marks = backend.state(HostMarks)
    marks.forget(targets, targets + sizes)
    access.move(targets, kept.ctypes.data + sizes.cumsum() - sizes, sizes, thrifty=False)
    marks.write(targets, runs, np.zeros(len(runs), bool))


class _Batch(Copy):
    changes: Callable[[], Iterable[Finding]] | None = None

    def __init__(self, source: Side, target: Side, direction: Direction, *, blocks: bool) -> None:
        self._sizes, self._scheduler = source.stops - source.starts, backend.stream().scheduler
        super().__init__(int(self._sizes.sum()), None, None)
        self.title = " to ".join("device" if each else "host" for each in direction)
        self.stands_alone = direction != WITHIN_DEVICE
        self._source = OnDevice(source, blocks=blocks) if direction.from_device else OnHost(source)
        self._target = OnDevice(target, blocks=blocks) if direction.to_device else OnHost(target)
        _check_overlaps(source, target)
        sides = self._source, self._target
        self.operands = [x for side in sides if isinstance(side, OnDevice) for x in side.operands()]
        self._hosts = [each for each in sides if isinstance(each, OnHost)]
        self._waiting: list[list[transfers.Download]] = []

    def refuse_capture(self) -> None:
        for host in self._hosts:
            if len(at := host.pageable()):
                raise CAPTURED_PAGEABLE.error(
                    f"{host.side.call} at {self.place}: expected a pinned {host.side.label} during "
                    f"a capture, got pageable memory at {int(host.side.starts[at[0]]):#x}"
                )

    def stale(self) -> Iterable[Finding]:
        return self.changes() if self.changes else ()

    def held_back(self, queue: Strand) -> None:
        if isinstance(target := self._target, OnHost) and self._scheduler.sanitizer.checks:
            run = Run(self.title, self.place, NEVER, queue, queue, None, 0)
            wait = partial(transfers.Download, self._scheduler, run)
            self._waiting.append([wait(host, rows) for host, rows, *_ in target.tensors()])
            backend.state(Holders).watch(holder for holder, _ in target.parts)

    def run(self, clock: Clock) -> None:
        run, source, target = self._scheduler.running, self._source, self._target
        for each in self._waiting.pop(0) if self._waiting else ():
            each.forget()
        backend.state(Holders).sweep()
        for host in self._hosts if self.moment else ():
            host.check_still_there()
        pends = run.epoch != NEVER and self._scheduler.sanitizer.checks
        sources = list(source.tensors()) if isinstance(source, OnHost) else []
        for tensor, rows, *_ in sources:
            transfers.before_reading(tensor, run, rows)
        runs = source.read_marks()
        if isinstance(target, OnHost):
            self._to_host(target, runs, pends)
        else:
            if self._sizes.max() >= VAST:
                target.release_pages()
            target.write_marks(runs, self._move(np.arange(len(self._sizes)), runs))
        for tensor, rows, holder, _ in sources if pends else ():
            pending.Source(self._scheduler, tensor, rows, holder).begin()

    def _move(self, at: np.ndarray, runs: Runs) -> np.ndarray:
        """Makes these copies, which have those marks. Returns which runs it has left out."""
        sources, targets, sizes = self._source.side.starts, self._target.side.starts, self._sizes
        small = at[sizes[at] < VAST]
        access.move(targets[small], sources[small], sizes[small], thrifty=False)
        unsent = (runs[:, 3] == Mark.POISON) & (runs[:, 2] - runs[:, 1] >= _LONG_RUN)
        unsent &= sizes[runs[:, 0]] >= VAST
        for each in at[sizes[at] >= VAST]:
            holes = runs[unsent & (runs[:, 0] == each)]
            lows, highs = np.append(0, holes[:, 2]), np.append(holes[:, 1], sizes[each])
            access.move(targets[each] + lows, sources[each] + lows, highs - lows, thrifty=True)
        return unsent

    def _to_host(self, target: OnHost, runs: Runs, pends: bool) -> None:
        run, marks, side = self._scheduler.running, backend.state(HostMarks), target.side
        tensors, now = list(target.tensors()), np.ones(len(self._sizes), bool)
        for tensor, rows, *_ in tensors:
            transfers.before_writing(tensor, run, rows)
        for origin in (marks.origins[each] for each in np.unique(runs[:, 4])):
            if isinstance(origin, Reuse):
                problem = (
                    f"{run} gives the host values that come from a tensor allocated at {origin}"
                )
                self._scheduler.sanitizer.report([OVERWRITTEN.finding(problem)])
        with contextlib.ExitStack() as stack:
            for tensor, rows, *_ in tensors:
                stack.enter_context(transfers.changing(tensor, rows))
            marks.forget(side.starts, side.stops)
            for tensor, rows, holder, at in tensors if pends else ():
                destination = pending.Destination(self._scheduler, tensor, rows, holder)
                if self._sizes[at].max() < VAST:
                    destination.hold(self._kept(np.sort(at), runs))
                    now[at] = False
            runs = runs[now[runs[:, 0]]]
            marks.write(side.starts, runs, self._move(np.flatnonzero(now), runs))
        if pends:
            backend.state(Holders).watch(holder for holder, _ in target.parts)

    def _kept(self, at: np.ndarray, runs: Runs) -> partial[None]:
        """Reads the sources of these copies, and returns what writes their destinations."""
        sizes, runs = self._sizes[at], runs[np.isin(runs[:, 0], at)]
        kept, runs[:, 0] = np.empty(sizes.sum(), np.uint8), at.searchsorted(runs[:, 0])
        places = kept.ctypes.data + sizes.cumsum() - sizes
        access.move(places, self._source.side.starts[at], sizes, thrifty=False)
        return partial(_deliver, self._target.side.starts[at], kept, sizes, runs)


def copy(
    call: str,
    copies: np.ndarray,
    direction: Direction,
    stream: Stream | None,
    changes: Callable[[], Iterable[Finding]] | None = None,
) -> None:
    """`copies` is a source, a destination and a size, or has a row of those for each copy.

    Without a `stream` the host copies at once, and waits for no stream first. Each replay asks for
    the `changes` to the caller's lists.
    """
    rows, numbers = copies.reshape(-1, 3), np.flatnonzero(copies[..., 2])
    if len(np.unique(rows[numbers, 1])) < len(numbers):  # A copy may be listed twice.
        numbers = numbers[np.sort(np.unique(rows[numbers], axis=0, return_index=True)[1])]
    if direction.from_device == direction.to_device:
        numbers = numbers[rows[numbers, 0] != rows[numbers, 1]]
    if not len(numbers):
        return
    sources, targets, sizes = rows[numbers].T
    sizes = np.minimum(sizes, 1 << 60)
    named = numbers if copies.ndim > 1 else None
    source = Side(call, sources, sources + sizes, False, named)
    target = Side(call, targets, targets + sizes, True, named)
    current = stream or backend.stream()
    with current.scheduler.lock:
        backend.state(Holders).sweep()
        task = _Batch(source, target, direction, blocks=not stream)
        task.changes = changes
        if stream:
            stream.submit(task)
        else:
            current.scheduler.run_blocking(task, Queue(current.id, current.queue.memory, {}))
