"""The runtime's copies, and facts of a device. Each returns a status, in which 0 is success."""

import operator
from collections.abc import Callable

import numpy as np

from sim_npu.device import Stream
from sim_npu.errors import LaunchError, UnsupportedError
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.refusals import COPY_DIRECTION, COPY_SIZE, COPY_STREAM, NO_DEVICE
from sim_npu.torch_backend.tensors.raw import copies
from sim_npu.verdict.callers import caller

_KINDS = copies.WITHIN_HOST, copies.TO_DEVICE, copies.TO_HOST, copies.WITHIN_DEVICE
_OTHER_KINDS = range(4, 8)
_ARCHITECTURE, _ARCHITECTURES = 601, {"Ascend910B": 2201, "Ascend310P": 2002}


def get_device_info(device_id: int, attr: int) -> tuple[int, int]:
    """The attribute's value, and then the status. Asking does not count as using the device."""
    family = backend.first().chip.family
    if attr != _ARCHITECTURE or family not in _ARCHITECTURES:
        raise UnsupportedError(
            f"acl.rt.get_device_info: attribute {attr} of an {family} is not modelled. "
            "Use torch.npu.get_device_properties."
        )
    if operator.index(device_id) not in range(len(backend.physical_ids())):
        return 0, int(NO_DEVICE.status)
    return _ARCHITECTURES[family], 0


def memcpy(dst: int, dest_max: int, src: int, count: int, kind: int) -> int:
    """Copies `count` raw bytes at once. It waits for no stream."""
    return _copy("acl.rt.memcpy", (dst, dest_max, src, count, kind), lambda: None)


def memcpy_async(dst: int, dest_max: int, src: int, count: int, kind: int, stream: int) -> int:
    """Queues the copy on the stream whose `npu_stream` is given."""
    return _copy("acl.rt.memcpy_async", (dst, dest_max, src, count, kind), lambda: _stream(stream))


def _stream(handle: int) -> Stream:
    for device in list(backend.active.devices.values()):
        if stream := device.current_stream.current.by_id.get(handle):
            return stream
    problem = f"expected {COPY_STREAM.text}, got {handle!r}"
    raise COPY_STREAM.error(f"acl.rt.memcpy_async stream at {caller()}: {problem}")


def _copy(call: str, arguments: tuple[int, ...], stream: Callable[[], Stream | None]) -> int:
    dst, dest_max, src, count, kind = map(operator.index, arguments)
    if kind in _OTHER_KINDS:
        raise UnsupportedError(f"{call}: kind {kind} is not modelled. Pass 0, 1, 2 or 3.")
    try:
        if kind not in range(len(_KINDS)):
            raise COPY_DIRECTION.error(f"{call} kind at {caller()}: expected 0 to 3, got {kind}")
        if not 0 <= count <= dest_max:
            problem = f"expected 0 to dest_max, which is {dest_max}, got {count}"
            raise COPY_SIZE.error(f"{call} count at {caller()}: {problem}")
        row = np.array([max(min(each, 1 << 62), -1) for each in (src, dst, count)], np.int64)
        copies.copy(call, row, _KINDS[kind], stream())
    except LaunchError as refusal:
        copies.report(refusal)
        return int(refusal.status)
    return 0
