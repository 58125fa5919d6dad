"""Non-blocking copies between pinned memory and the device, until the host has waited for them.

A source is compared, at the wait, with what it held when it was copied. A destination holds poison
wherever the copy changes it. Its tensor also reports any use through PyTorch, and then gets the
values at once.
"""

import contextlib
import ctypes
import os
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sim_npu.device.streams.scheduler import Scheduler
from sim_npu.errors import Finding
from sim_npu.tensor import Buffer
from sim_npu.tensor.footprint import Footprint
from sim_npu.torch_backend.internals import private
from sim_npu.torch_backend.refusals import EARLY_READ, REFILLED
from sim_npu.torch_backend.tensors import memory
from sim_npu.verdict.callers import caller

_MOST_PENDING = 256
"""Past this the oldest counts as waited for, so that a program that never waits stays level."""
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LOOK_AT_NO_VALUE = {
    *("__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "nelement", "stride"),
    *("element_size", "storage_offset", "data_ptr", "untyped_storage", "numpy", "get_device"),
    *("ndimension", "record_stream", "_is_view", "result_type", "storage", "requires_grad_"),
    "_has_compatible_shallow_copy_type",
}
_MAY_ALIAS = {
    *("__getitem__", "cpu", "npu", "to", "type", "_make_subclass"),
    *("float", "half", "bfloat16", "int", "long"),
}
_INDEXING = {"__getitem__", "__setitem__", "index_select"}
_pending: dict[int, list["_Transfer"]] = {}
"""By the address of the host's storage."""
_watched: dict[int, list[weakref.ref[torch.Tensor]]] = {}


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _overlapping(host: torch.Tensor) -> list["_Transfer"]:
    transfers = _pending.get(_address(host), ()) if host.numel() else ()
    same = (each for each in transfers if each.storage() is host.untyped_storage())
    return [each for each in same if each.extent.overlaps(memory.extent(host))]


class _Transfer:
    """Made by the task that copies."""

    def __init__(self, scheduler: Scheduler, host: torch.Tensor) -> None:
        self.scheduler, self.run = scheduler, scheduler.running
        self.storage = weakref.ref(host.untyped_storage())
        self.extent, self.address = memory.extent(host), _address(host)
        _pending.setdefault(self.address, []).append(self)
        scheduler.unawaited[self.end] = self.run.epoch
        if len(scheduler.unawaited) > _MOST_PENDING:
            scheduler.complete([next(iter(scheduler.unawaited))])

    def forget(self) -> None:
        self.scheduler.unawaited.pop(self.end, None)
        _pending[self.address].remove(self)
        if not _pending[self.address]:
            del _pending[self.address]
            for reference in _watched.pop(self.address, ()):
                if (tensor := reference()) is not None:
                    tensor.__class__ = torch.Tensor

    def is_intact(self) -> bool:
        """Whether the host's storage is alive, and has not been resized to less."""
        storage = self.storage()
        return storage is not None and storage.nbytes() >= self.extent.offset + self.extent.nbytes

    def end(self) -> list[Finding]:
        raise NotImplementedError

    def complete(self) -> None:
        self.scheduler.complete([self.end])


class _Upload(_Transfer):
    def __init__(self, scheduler: Scheduler, host: torch.Tensor, target: Buffer) -> None:
        self.host, self.target, self._digest = host, target, _digest(host)
        super().__init__(scheduler, host)

    def is_unread(self) -> bool:
        latest = next(reversed(self.target.root.uses.values()), None)
        return latest is not None and latest.run is self.run

    def end(self) -> list[Finding]:
        self.forget()
        if not self.is_intact() or _digest(self.host) == self._digest:
            return []
        problem = (
            f"The source of a non-blocking copy, {self.run}, was changed before the host waited "
            "for it. The device may copy the later values"
        )
        return [REFILLED.finding(problem).placed(self.run.name.partition(" at ")[2])]


class _Download(_Transfer):
    def __init__(self, scheduler: Scheduler, host: torch.Tensor, source: torch.Tensor) -> None:
        self._values = torch.empty(host.shape, dtype=host.dtype, device="cpu").copy_(source)
        if (bits := _BITS.get(host.itemsize)) and host.dtype != torch.bool and not host.is_conj():
            host.view(bits).masked_fill_(host.view(bits) != self._values.view(bits), -1)
        self._layout = host.storage_offset(), host.shape, host.stride()
        super().__init__(scheduler, host)

    def end(self) -> list[Finding]:
        self.forget()
        if (storage := self.storage()) is not None and self.is_intact():
            with torch.inference_mode(), private.no_dispatch_modes():
                self._values.new_empty(0).set_(storage, *self._layout).copy_(self._values)
        return []

    @property
    def footprint(self) -> Footprint:
        return Footprint.whole(self.extent)

    def interrupt(self, user: object) -> None:
        self.end()
        problem = f"{user} uses the destination of {self.run}, which nothing has waited for"
        self.scheduler.sanitizer.report([EARLY_READ.finding(problem)])


def _digest(host: torch.Tensor) -> int:
    with torch.inference_mode(), private.no_dispatch_modes():
        flat = host.resolve_conj().resolve_neg().reshape(-1).contiguous()
        # Not through NumPy, after which the storage could never be resized.
        return zlib.crc32((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr()))


def before_reading(scheduler: Scheduler, host: torch.Tensor, name: str, *known: Any) -> None:
    """A copy may take what an earlier one brings to the host, if these clocks know of that."""
    for each in _overlapping(host):
        if isinstance(each, _Download):
            if scheduler.timeline.precedes(each.run.epoch, *known):
                each.end()
            else:
                each.interrupt(name)


def before_writing(host: torch.Tensor) -> None:
    for each in _overlapping(host):
        each.complete()


def before_kernel(address: int) -> None:
    """A kernel may read or write anywhere in this pinned storage."""
    for each in list(_pending.get(address, ())):
        each.complete()


def _all_pending() -> list[_Transfer]:
    return [each for transfers in list(_pending.values()) for each in transfers]


def settle() -> None:
    """Ends every pending copy, as when a test or the program is over. It orders nothing.

    Refilled sources are reported as usual, and raised only once nothing is pending.
    """
    transfers = _all_pending()
    with contextlib.ExitStack() as stack:
        for scheduler in {each.scheduler: None for each in transfers}:
            stack.enter_context(scheduler.lock)
            stack.callback(
                scheduler.complete, [x.end for x in transfers if x.scheduler is scheduler]
            )


def _disown() -> None:
    """What a forked child does to its own copy of the memory cannot reach the parent's device."""
    for each in _all_pending():
        each.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


def uploaded(scheduler: Scheduler, host: torch.Tensor, target: Buffer) -> None:
    """What an earlier copy delivered does not matter if this one replaces it unread."""
    start, stop = target.offset, target.offset + target.nbytes
    for each in _overlapping(host):
        if isinstance(each, _Upload) and each.target.root is target.root:
            covered = start <= each.target.offset <= stop - each.target.nbytes
            if covered and each.is_unread():
                each.forget()
    _Upload(scheduler, host, target)


def download(
    scheduler: Scheduler, host: torch.Tensor, source: torch.Tensor, users: Sequence[Any]
) -> None:
    """`users` are the caller's own objects for the memory of `host`."""
    _Download(scheduler, host, source)
    for each in users:
        _watch(each)


def _watch(tensor: Any) -> None:
    if type(tensor) is torch.Tensor and (address := _address(tensor)) in _pending:
        _watched.setdefault(address, []).append(weakref.ref(tensor))
        tensor.__class__ = _Awaited


def _may_alias(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if not name.startswith("__") else None
    overloads = (getattr(packet, each) for each in packet.overloads()) if packet else ()
    return name in _MAY_ALIAS or any(overload.is_view for overload in overloads)


def _selected(name: str, args: Sequence[Any]) -> Footprint:
    """The elements of its first tensor that one of `_INDEXING` touches."""

    def select(x: torch.Tensor) -> torch.Tensor:
        return x.index_select(*args[1:]) if name == "index_select" else x[args[1]]

    host = args[0]
    if _address(part := select(host)) == _address(host) and part.numel():
        return Footprint.whole(memory.extent(part))
    places = torch.full(part.shape, host.storage_offset(), device="cpu")
    for axis, (size, stride) in enumerate(zip(host.shape, host.stride(), strict=True)):
        steps = torch.arange(size, device="cpu").view(-1, *[1] * (host.ndim - 1 - axis)) * stride
        places += select(steps.expand(host.shape))
    return Footprint(lambda: (places.numpy() * host.itemsize, host.itemsize))


class _Awaited(torch.Tensor):
    """The class of a destination while its copy is pending."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, leaves = getattr(function, "__name__", ""), private.tree_leaves((args, kwargs))
        with private.no_subclass_functions():
            used = [each for each in leaves if type(each) is cls]
            harmless = name.startswith(("is_", "new_")) or name.endswith("_like")
            harmless |= name == "copy_" and any(map(memory.on_npu, leaves))  # The copy checks.
            if harmless or name in _LOOK_AT_NO_VALUE or _may_alias(name):
                result = function(*args, **kwargs or {})
                made = [x for x in private.tree_leaves(result) if isinstance(x, torch.Tensor)]
                views = [x for x in made if x.is_cpu and _address(x) in map(_address, used)]
                for view in views:
                    _watch(view)
                copied = any(x.is_cpu for x in made) and not views and _may_alias(name)
                if not copied:
                    return result
            for position, tensor in enumerate(used):
                indexed = name in _INDEXING and not (position or kwargs) and args[0] is tensor
                for each in _overlapping(tensor):
                    if isinstance(each, _Download) and (
                        not indexed or _selected(name, args).meets(each.footprint)
                    ):
                        with each.scheduler.lock:
                            if each.end in each.scheduler.unawaited:
                                each.interrupt(f"{name} at {caller()}")
            return function(*args, **kwargs or {})
