"""The context that an operation is set up and executed in."""

from collections.abc import Sequence

from sim_npu.device import Device, Stream
from sim_npu.errors import LaunchError, Status

_TILING_POOL_BYTES = 32 * (3 << 20)


class Context:
    """Streams to launch on, and a tiling pool that takes 96 MiB of device memory.

    As in ATB, a new context has one null stream, and executing on that is refused: pass
    `streams=[device.default_stream]`, or leave `context=` out to use the device's own.
    """

    def __init__(self, device: Device, *, streams: Sequence[Stream | None] = (None,)) -> None:
        self.streams = streams
        self._tiling_pool = device.memory.allocate(_TILING_POOL_BYTES)

    @property
    def streams(self) -> Sequence[Stream | None]:
        """An operation launches on the one at its `stream_id`."""
        return self._streams

    @streams.setter
    def streams(self, streams: Sequence[Stream | None]) -> None:
        if not streams:
            message = "A context needs at least one stream, got none."
            raise LaunchError(message, Status.ERROR_INVALID_PARAM, "runtime", "context.streams")
        self._streams = tuple(streams)
