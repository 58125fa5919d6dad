"""Non-blocking copies between pinned memory and the device, until the host has waited for them.

A source is compared, at the wait, with what it held when it was copied. A destination holds poison
wherever the copy changes it. A copy is forgotten early only if a later one stands for it, or if
its host memory is gone.

A kernel's loads and stores of pinned memory are pending in the same way. But the host may refill
what it has loaded, and what it has stored is there at once.
"""

import contextlib
import ctypes
import os
import weakref
import zlib
from collections.abc import Iterator
from typing import TypeVar

import torch

from sim_npu.device.sanitizer.races import RACE
from sim_npu.device.streams.scheduler import Scheduler
from sim_npu.device.tasks.ordering import NEVER, Run
from sim_npu.errors import Finding
from sim_npu.tensor import Buffer
from sim_npu.tensor.footprint import Footprint
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.refusals import EARLY_READ, REFILLED
from sim_npu.torch_backend.tensors import memory

_SWEEP_BYTES, _LEAST_BYTES = 1 << 20, 16 << 10
"""Dropped host memory is looked for after so many bytes, of which each copy counts some."""
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_T = TypeVar("_T", bound="Transfer")


class Pinned:
    """One storage, for as long as it has pending copies."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = weakref.ref(storage)
        self.kept: torch.UntypedStorage | None = None
        """The storage of an upload, which may be refilled and dropped before it is compared."""
        self.transfers: list[Transfer] = []
        self.watched = weakref.WeakValueDictionary[int, torch.Tensor]()
        """The caller's tensors whose class has been changed."""

    def sweep(self) -> None:
        """Ends its copies if the caller has let go, so that nothing can change or read it."""
        for each in self.transfers:
            each.compare()
        holds, self.kept = self.kept is not None, None
        if (storage := self.storage()) is None:
            for each in list(self.transfers):
                each.scheduler.complete([each.end])
        elif holds:
            self.kept = storage


class _Copies(backend.State):
    def __init__(self) -> None:
        self.pinned: dict[int, Pinned] = {}
        self.room = _SWEEP_BYTES

    def all(self) -> list["Transfer"]:
        return [each for pinned in list(self.pinned.values()) for each in pinned.transfers]

    def spend(self, nbytes: int) -> None:
        self.room -= max(nbytes, _LEAST_BYTES)
        if self.room < 0:
            for pinned in list(self.pinned.values()):
                pinned.sweep()
            live = sum(max(each.nbytes, _LEAST_BYTES) for each in self.all())
            self.room = max(live, _SWEEP_BYTES)

    def retire(self) -> None:
        for each in self.all():
            each.end()


def pinned_of(host: torch.Tensor) -> Pinned | None:
    pending = backend.state(_Copies).pinned
    return pending.get(id(host.untyped_storage())) if pending and host.numel() else None


def storages() -> list[torch.UntypedStorage]:
    """Those with pending copies. A search for plain tensors would miss any that are watched."""
    alive = (each.storage() for each in list(backend.state(_Copies).pinned.values()))
    return [each for each in alive if each is not None]


def overlapping(host: torch.Tensor, kind: type[_T], rows: Footprint | None = None) -> list[_T]:
    """Those that use any of this tensor's bytes, or of these `rows` among them."""
    if (pinned := pinned_of(host)) is None or pinned.storage() is None:
        return []
    extent = memory.extent(host)
    return [
        x
        for x in pinned.transfers
        if isinstance(x, kind)
        and x.extent.overlaps(extent)
        and (not (rows or x.rows) or x.footprint.meets(rows or Footprint.whole(extent)))
    ]


class Transfer:
    """Made by the task that copies. One whose `run` has no epoch stands for a task that waits."""

    verb = ""

    def __init__(
        self, scheduler: Scheduler, run: Run, host: torch.Tensor, rows: Footprint | None = None
    ) -> None:
        self.rows = rows
        """Set if it uses only some of its extent, as a kernel may."""
        self.scheduler, self.run, self.extent = scheduler, run, memory.extent(host)
        self._layout, self._dtype = (host.storage_offset(), host.shape, host.stride()), host.dtype
        self._copies, storage = backend.state(_Copies), host.untyped_storage()
        self.nbytes = int((rows.spans[1] - rows.spans[0]).sum()) if rows else self.extent.nbytes
        self._copies.spend(self.nbytes)
        self._key, known = id(storage), self._copies.pinned
        if self._key in known and known[self._key].storage() is None:  # The id has been reused.
            known[self._key].sweep()
        self.pinned = known[self._key] = known.get(self._key) or Pinned(storage)
        self.pinned.transfers.append(self)
        if run.epoch != NEVER:
            scheduler.unawaited[self.end] = run.epoch

    @property
    def footprint(self) -> Footprint:
        return self.rows or Footprint.whole(self.extent)

    def host(self) -> torch.Tensor | None:
        """Unless the storage is gone, or has been resized to less."""
        storage = self.pinned.storage()
        if storage is None or storage.nbytes() < self.extent.offset + self.extent.nbytes:
            return None
        return torch.empty(0, dtype=self._dtype, device="cpu").set_(storage, *self._layout)

    def precedes(self, run: Run) -> bool:
        return self.scheduler.timeline.precedes(self.run.epoch, run.strand.clock)

    def compare(self) -> None:
        """Notes whether the host has changed what it should not."""

    def forget(self) -> None:
        self.scheduler.unawaited.pop(self.end, None)
        if self in self.pinned.transfers:
            self.pinned.transfers.remove(self)
            if not self.pinned.transfers:
                del self._copies.pinned[self._key]
                for tensor in list(self.pinned.watched.values()):
                    tensor.__class__ = torch.Tensor

    def end(self) -> list[Finding]:
        self.forget()
        return []


class Upload(Transfer):
    verb, refilled = "reads", False
    digest: int | None = None

    def read(self) -> int | None:
        """A digest of the source, if that is still there."""
        raise NotImplementedError

    def compare(self) -> None:
        self.refilled = self.refilled or self.read() not in (None, self.digest)

    def end(self) -> list[Finding]:
        self.compare()
        self.forget()
        problem = (
            f"The source of a non-blocking copy, {self.run}, was changed before the host waited "
            "for it. The device may copy the later values"
        )
        return [REFILLED.finding(problem).placed(self.run.place)] if self.refilled else []


class _TensorUpload(Upload):
    def __init__(self, scheduler: Scheduler, host: torch.Tensor, target: Buffer) -> None:
        super().__init__(scheduler, scheduler.running, host)
        self.pinned.kept = host.untyped_storage()
        self.targets, self.digest = [(weakref.ref(target.root), target.extent)], self.read()

    def read(self) -> int | None:
        with torch.inference_mode(), private.no_dispatch_modes():
            if (host := self.host()) is None:
                return None
            flat = host.reshape(-1).contiguous()
            # Not through NumPy, after which the storage could never be resized.
            return zlib.crc32((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr()))

    @property
    def state(self) -> object:
        return self.extent, self.digest, self.refilled

    def is_replaced_unread(self, target: Buffer) -> bool:
        return target.root.last_run is self.run and all(
            root() is target.root and 0 <= at.offset - target.offset <= target.nbytes - at.nbytes
            for root, at in self.targets
        )


class Download(Transfer):
    verb, target = "writes", "destination"
    _values: torch.Tensor | None = None

    def begin(self, host: torch.Tensor, source: torch.Tensor) -> None:
        values = torch.empty(host.shape, dtype=host.dtype, device="cpu").copy_(source)
        with changing(host):
            if (
                (bits := _BITS.get(host.itemsize))
                and host.dtype != torch.bool
                and not host.is_conj()
            ):
                host.view(bits).masked_fill_(host.view(bits) != values.view(bits), -1)
        self._values = values.conj() if host.is_conj() else values

    def deliver(self) -> None:
        values, self._values = self._values, None
        with torch.inference_mode(), private.no_dispatch_modes():
            if values is not None and (host := self.host()) is not None:
                with excused(host):
                    host.copy_(values)

    def end(self) -> list[Finding]:
        self.deliver()
        return super().end()

    def interrupt(self, user: object) -> None:
        self.end()
        problem = f"{user} uses the {self.target} of {self.run}, which nothing has waited for"
        self.scheduler.sanitizer.report([EARLY_READ.finding(problem)])


class _Load(Transfer):
    verb = "reads"


class _Store(Download):
    target = "pinned output"


@contextlib.contextmanager
def excused(host: torch.Tensor, rows: Footprint | None = None) -> Iterator[None]:
    """What the block writes there does not count as the host's refilling a source."""
    uploads = overlapping(host, Upload, rows)
    for each in uploads:
        each.compare()
    yield
    for each in uploads:
        each.digest = each.read()


def changing(
    host: torch.Tensor, rows: Footprint | None = None
) -> contextlib.AbstractContextManager[None]:
    """For a block in which the device writes to this memory, after the earlier copies."""
    for each in overlapping(host, Download, rows):
        each.deliver()
    return excused(host, rows)


def before_reading(host: torch.Tensor, run: Run, rows: Footprint | None = None) -> None:
    """A task may take what an earlier one brings to the host, if it is ordered after that."""
    for each in overlapping(host, Download, rows):
        if each.precedes(run):
            each.deliver()
        else:
            each.interrupt(run)


def before_writing(host: torch.Tensor, run: Run, rows: Footprint | None = None) -> None:
    for each in overlapping(host, Transfer, rows):
        if not each.precedes(run):
            check = REFILLED if isinstance(each, Upload) and run.epoch == NEVER else RACE
            problem = f"{run} writes pinned memory that {each.run} {each.verb}"
            found = check.finding(f"{problem}, with nothing to order them")
            return each.scheduler.sanitizer.report([found])


def bytes_of(storage: torch.UntypedStorage, start: int, stop: int) -> torch.Tensor:
    with private.no_dispatch_modes():
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage, start, [stop - start])


def kernel_used(
    scheduler: Scheduler, storage: torch.UntypedStorage, rows: Footprint, *, writes: bool
) -> None:
    """Checks what the running kernel has loaded or stored there, which is then pending."""
    (starts, stops), run = rows.spans, scheduler.running
    host = bytes_of(storage, int(starts[0]), int(stops[-1]))
    (before_writing if writes else before_reading)(host, run, rows)
    latest = (_Store if writes else _Load)(scheduler, run, host, rows if len(starts) > 1 else None)
    for each in overlapping(host, type(latest))[:-1]:
        if each.precedes(run) and rows.covers(each.footprint):
            each.forget()


def uploaded(scheduler: Scheduler, host: torch.Tensor, target: Buffer) -> None:
    """What an earlier copy delivered does not matter if this one replaces it unread."""
    upload = _TensorUpload(scheduler, host, target)
    for each in overlapping(host, _TensorUpload)[:-1]:
        if each.is_replaced_unread(target):
            each.forget()
        elif each.precedes(upload.run) and each.state == upload.state:
            upload.targets[1:] = each.targets[:1]
            each.forget()


def download(scheduler: Scheduler, host: torch.Tensor, source: torch.Tensor) -> None:
    (latest := Download(scheduler, scheduler.running, host)).begin(host, source)
    for each in overlapping(host, Download)[:-1]:
        if each.run.epoch != NEVER and each.extent == latest.extent:
            each.forget()


def settle() -> None:
    """Ends every pending copy, as when a test or the program is over. It orders nothing.

    Refilled sources are reported as usual, and raised only once nothing is pending.
    """
    if transfers := backend.state(_Copies).all():
        with (scheduler := transfers[0].scheduler).lock:
            scheduler.complete([each.end for each in transfers])


def _disown() -> None:
    """What a forked child does to its own copy of the memory cannot reach the parent's device."""
    for each in backend.state(_Copies).all():
        each.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
