"""How many cores a device's or a stream's operators may use. The timing model assumes all."""

import weakref
from typing import Any

from sim_npu import device as runtime
from sim_npu.torch_backend import backend
from torch_npu.npu.streams import Stream

_Cores = dict[str, int]


class _Limits(backend.State):
    def __init__(self) -> None:
        self.devices: dict[int, _Cores] = {}
        self.streams = weakref.WeakKeyDictionary[runtime.Stream, _Cores]()


def _all_of(device: Any) -> _Cores:
    chip = backend.device(backend.named(device)).chip
    return {"cube_core_num": chip.cube_cores, "vector_core_num": chip.vector_cores}


def _changes(device: Any, *counts: int) -> _Cores:
    """A count of -1 leaves that limit as it is."""
    changes = {}
    for (name, most), count in zip(_all_of(device).items(), counts, strict=True):
        if not isinstance(count, int) or not -1 <= count <= most:
            raise RuntimeError(f"A limit of {name} must be -1, or up to {most}, got {count!r}.")
        if count != -1:
            changes[name] = count
    return changes


def _inner(stream: Stream) -> runtime.Stream:
    if not isinstance(stream, Stream):
        raise TypeError(f"Expected a torch.npu.Stream, got {stream!r}.")
    return stream.inner


def set_device_limit(device: Any, cube_num: int = -1, vector_num: int = -1) -> None:
    changes = _changes(device, cube_num, vector_num)
    backend.state(_Limits).devices.setdefault(backend.index_of(device), {}).update(changes)


def get_device_limit(device: Any) -> _Cores:
    return _all_of(device) | backend.state(_Limits).devices.get(backend.index_of(device), {})


def set_stream_limit(stream: Stream, cube_num: int = -1, vector_num: int = -1) -> None:
    own = backend.state(_Limits).streams.setdefault(_inner(stream), {})
    own.update(_changes(stream.device_index, cube_num, vector_num))


def get_stream_limit(stream: Stream) -> _Cores:
    """Its own limits, or else its device's."""
    own = backend.state(_Limits).streams.get(_inner(stream), {})
    return get_device_limit(stream.device_index) | own


def reset_stream_limit(stream: Stream) -> None:
    backend.state(_Limits).streams.pop(_inner(stream), None)
