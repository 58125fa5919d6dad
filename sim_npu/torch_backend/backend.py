"""The one owner of the stand-in's state: the devices that `npu` stands for, and all else."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, ClassVar, TypeVar

import torch

from sim_npu._config import VISIBLE, check_count, visible_ids
from sim_npu._forks import use_device
from sim_npu.device import Device, Stream
from sim_npu.torch_backend.refusals import NO_DEVICE, UNCHOSEN
from sim_npu.verdict import reporter
from sim_npu.verdict.callers import caller


class State:
    """What one module keeps from call to call. `state` makes one for each `Backend`."""

    lasting: ClassVar[bool] = False
    """Whether it passes to the next `Backend`, as what other processes count on must."""

    def retire(self) -> None:
        """Called when the device is replaced, to undo what was done to objects that live on."""


_S = TypeVar("_S", bound=State)


class _Thread(threading.local):
    index = 0
    has_chosen = False
    """Whether it has set a device. A new thread has not, whatever its parent did."""
    was_asked = False
    """Whether C++ has just asked for its device, as it does to turn `.to("npu")` into `npu:0`."""


class Backend:
    """Replacing the device makes a new one. It inherits only what belongs to the host."""

    def __init__(self, first: Device | None = None, before: "Backend | None" = None) -> None:
        self.devices: dict[int, Device] = {0: first} if first else {}
        self.thread = _Thread()
        self.chosen: set[int] = set()
        """The devices that threads have set."""
        self.is_elsewhere = False
        """Whether there are some, and `npu:0` is not among them."""
        self.visible: dict[int, int] = {}
        """The physical id for each index. Fixed once a device has been used."""
        self.options = SimpleNamespace(allow_internal_format=False)
        self.sync_debug = 0
        """1 if a wait for a stream is to warn, and 2 if it is to raise."""
        self.states: dict[type[State], Any] = {}
        self.physical: int | None = before.physical if before else None
        self.watcher: Callable[[Device], None] | None = before.watcher if before else None
        for kind, each in list(before.states.items()) if before else ():
            if kind.lasting:
                self.states[kind] = each
            else:
                each.retire()


active = Backend()

if hasattr(os, "register_at_fork"):  # A child may be given other devices than its parent.
    os.register_at_fork(after_in_child=lambda: active.visible.clear())


def state(kind: type[_S]) -> _S:
    """The active `Backend`'s instance of `kind`, which is made when it is first asked for."""
    states = active.states
    return states[kind] if kind in states else states.setdefault(kind, kind())


def choose(chosen: Device | None, sanitize: str | None, count: int | None) -> None:
    global active
    check_count(count)
    if chosen or not active.devices:
        active = Backend(chosen or Device(), active)
    if count is not None:
        active.physical, active.thread.index, active.visible = count, 0, {}
        active.chosen, active.is_elsewhere = set(), False
    if chosen and reporter.current and reporter.current.strict and chosen.sanitizer.mode == "raise":
        chosen.sanitizer.mode = "strict"  # Replacing the device does not weaken the run.
    if sanitize is not None:
        first().sanitizer.mode = sanitize
    if active.watcher:
        active.watcher(first())


def watch(watcher: Callable[[Device], None]) -> None:
    """Shows `watcher` the first device, now and whenever one is chosen."""
    active.watcher = watcher
    watcher(first())


def first() -> Device:
    return active.devices[0]


def physical_ids() -> list[int]:
    return [*active.visible.values()] or visible_ids(active.physical)


def current() -> int:
    return active.thread.index


def index_of(which: Any) -> int:
    """From an index, a `torch.device`, its name, or `None` for the current device."""
    if isinstance(which, torch.device):
        which = which.index
    elif which is not None and not isinstance(which, int):
        which = int(number) if (number := str(which).partition(":")[2]) else None
    if which is not None and which >= 0:
        return which
    if active.is_elsewhere and not active.thread.has_chosen:
        _check_unchosen()
    return active.thread.index


class Kinds(State):
    """The types of device that `torch.npu` takes for its own."""

    lasting = True

    def __init__(self) -> None:
        self.names = {"npu"}


def named(which: Any) -> Any:
    """For a device that a program gives to `torch.npu`, since `index_of` ignores its type."""
    is_typed = isinstance(which, str | torch.device)
    if is_typed and torch.device(which).type not in state(Kinds).names:
        raise ValueError(f"Expected an npu device, but got: {which}")
    return which


def _check_unchosen() -> None:
    """The main thread may count on the default, and so may any once that device is in use.

    So may the one that PyTorch starts for `async_save`. It waits on that device, but for nothing.
    """
    thread = threading.current_thread()
    may = thread is threading.main_thread() or active.thread.index or first().memory.in_use
    if not (may or thread.name.startswith("AsyncCheckpointExecutor")):
        working = ", ".join(f"npu:{index}" for index in sorted(active.chosen))
        problem = f"Thread {thread.name} has set no device, and so uses npu:0, not {working}"
        first().sanitizer.report([UNCHOSEN.finding(problem)])


def checked(which: Any) -> int:
    """The index of a device that is about to be used."""
    index = active.thread.index if which is None else index_of(which)
    if active.is_elsewhere and (thread := active.thread).was_asked:
        thread.was_asked = False
        if not (index or which is None or thread.has_chosen):
            _check_unchosen()
    if index in active.visible:
        return index
    ids = physical_ids()
    if index >= len(ids):
        listed = f" with {VISIBLE}={os.environ[VISIBLE]!r}" if VISIBLE in os.environ else ""
        count = "is 1 device" if len(ids) == 1 else f"are {len(ids)} devices"
        raise NO_DEVICE.error(f"Invalid device npu:{index}: there {count}{listed}")
    active.visible = dict(enumerate(ids))
    return index


def select(which: Any) -> None:
    use_device()
    active.thread.has_chosen = True
    active.thread.index = index = checked(which)
    active.chosen.add(index)
    active.is_elsewhere = 0 not in active.chosen


@contextlib.contextmanager
def using(which: Any) -> Iterator[None]:
    thread = active.thread
    before = thread.index, thread.has_chosen
    use_device()
    try:
        if which is not None:
            which, thread.has_chosen = index_of(which), True
        thread.index = checked(which)
        yield
    finally:
        thread.index, thread.has_chosen = before


def device(which: Any = None) -> Device:
    devices, index = active.devices, active.thread.index if which is None else index_of(which)
    if index not in devices:
        devices.setdefault(checked(index), first()._sibling(index))
    return devices[index]


def stream(which: Any = None) -> Stream:
    return device(which).current_stream


def announce_wait(what: object) -> None:
    """For a call that makes the host wait for a stream, while `sync_debug` is on."""
    message = f"called a synchronizing NPU operation: {what} at {(place := caller())}"
    if active.sync_debug == 2:
        raise RuntimeError(message)
    file, _, line = place.rpartition(":")
    warnings.warn_explicit(message, UserWarning, file, int(line or 0))
