"""The one device that PyTorch's `npu` stands for. PyTorch has room for one per process."""

from collections.abc import Callable

from sim_npu.device import Device, Stream

_device: Device | None = None
_watcher: Callable[[Device], None] | None = None


def choose(chosen: Device | None, sanitize: str | None) -> None:
    global _device
    _device = chosen or _device or Device()
    if sanitize is not None:
        _device.sanitizer.mode = sanitize
    watch(_watcher)


def watch(watcher: Callable[[Device], None] | None) -> None:
    """Shows `watcher` the device, now and whenever one is chosen."""
    global _watcher
    _watcher = watcher
    if watcher and _device:
        watcher(_device)


def device() -> Device:
    assert _device is not None, "install() chooses the device before anything can reach it."
    return _device


def stream() -> Stream:
    return device().current_stream
