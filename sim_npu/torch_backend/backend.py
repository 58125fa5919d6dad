"""The devices that PyTorch's `npu` stands for, and which of them each thread is using."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from sim_npu._config import VISIBLE, check_count, visible_ids
from sim_npu._forks import use_device
from sim_npu.device import Device, Stream
from sim_npu.torch_backend.refusals import NO_DEVICE
from sim_npu.verdict import reporter


class _Thread(threading.local):
    index = 0


_devices: dict[int, Device] = {}
_physical: int | None = None
_visible: list[int] = []
"""Fixed once a device has been used."""
_thread = _Thread()
_watcher: Callable[[Device], None] | None = None

if hasattr(os, "register_at_fork"):  # A child may be given other devices than its parent.
    os.register_at_fork(after_in_child=_visible.clear)


def choose(chosen: Device | None, sanitize: str | None, count: int | None) -> None:
    global _physical
    if count is not None or chosen is not None:
        _physical, _thread.index = check_count(count) or _physical, 0
        _visible.clear()
    if chosen or not _devices:
        _devices.clear()
        _devices[0] = chosen or Device()
    if chosen and reporter.current and reporter.current.strict and chosen.sanitizer.mode == "raise":
        chosen.sanitizer.mode = "strict"  # Replacing the device does not weaken the run.
    if sanitize is not None:
        first().sanitizer.mode = sanitize
    if _watcher:
        _watcher(first())


def watch(watcher: Callable[[Device], None]) -> None:
    """Shows `watcher` the first device, now and whenever one is chosen."""
    global _watcher
    _watcher = watcher
    watcher(first())


def first() -> Device:
    return _devices[0]


def physical_ids() -> list[int]:
    return _visible or visible_ids(_physical)


def current() -> int:
    return _thread.index


def index_of(which: Any) -> int:
    """From an index, a `torch.device`, its name, or `None` for the current device."""
    if isinstance(which, torch.device):
        which = which.index
    elif which is not None and not isinstance(which, int):
        which = int(number) if (number := str(which).partition(":")[2]) else None
    return _thread.index if which is None or which < 0 else which


def checked(which: Any) -> int:
    """The index of a device that is about to be used."""
    if (index := _thread.index if which is None else index_of(which)) < len(_visible):
        return index
    ids = physical_ids()
    if index >= len(ids):
        listed = f" with {VISIBLE}={os.environ[VISIBLE]!r}" if VISIBLE in os.environ else ""
        count = "is 1 device" if len(ids) == 1 else f"are {len(ids)} devices"
        raise NO_DEVICE.error(f"Invalid device npu:{index}: there {count}{listed}")
    _visible[:] = ids
    return index


def select(which: Any) -> None:
    use_device()
    _thread.index = checked(which)


@contextlib.contextmanager
def using(which: Any) -> Iterator[None]:
    before = _thread.index
    select(which)
    try:
        yield
    finally:
        _thread.index = before


def device(which: Any = None) -> Device:
    index = _thread.index if which is None else index_of(which)
    if index not in _devices:
        _devices.setdefault(checked(index), first()._sibling())
    return _devices[index]


def stream(which: Any = None) -> Stream:
    return device(which).current_stream
