"""The one device that PyTorch's `npu` stands for. PyTorch has room for one per process."""

from sim_npu.device import Device, Stream

_device: Device | None = None


def choose(chosen: Device | None, sanitize: str | None) -> None:
    global _device
    _device = chosen or _device or Device()
    if sanitize is not None:
        _device.sanitizer.mode = sanitize


def device() -> Device:
    assert _device is not None, "install() chooses the device before anything can reach it."
    return _device


def stream() -> Stream:
    return device().current_stream
