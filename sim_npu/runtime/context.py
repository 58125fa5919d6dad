"""The context that an operation is set up and executed in."""

import threading
import weakref
from collections.abc import Sequence

from sim_npu._forks import freed_in_child
from sim_npu.device import Device, Stream
from sim_npu.runtime.refusals import LAUNCH_MODE, NO_STREAMS, TILING_BLOCKS

_TILING_BLOCK_BYTES, _FEWEST_BLOCKS = 3 << 20, 32
DEFAULT_POOL_BYTES = _FEWEST_BLOCKS * _TILING_BLOCK_BYTES
_LAUNCH_MODES = ("kernel", "graph")


class Context:
    """Streams to launch on, a launch mode, and a tiling pool of 3 MiB blocks in device memory.

    As in ATB, a new context has one null stream, and executing on that is refused: pass
    `streams=[device.default_stream]`. Without `context=`, launches go to the current stream.

    In `launch_mode="graph"` an operation's first execute captures it. From then on its setup only
    rebinds addresses, and its execute ignores its pack, reads the host data again and replays.
    """

    def __init__(
        self,
        device: Device,
        *,
        streams: Sequence[Stream | None] = (None,),
        launch_mode: str = "kernel",
        tiling_blocks: int = _FEWEST_BLOCKS,
    ) -> None:
        if not isinstance(device, Device):
            raise TypeError(f"Expected Context(Device, ...), got {type(device).__name__}.")
        if launch_mode not in _LAUNCH_MODES:
            raise LAUNCH_MODE.error(f"Expected {LAUNCH_MODE.text}, got {launch_mode!r}")
        if not _FEWEST_BLOCKS <= tiling_blocks <= 1024:
            raise TILING_BLOCKS.error(f"Expected {TILING_BLOCKS.text}, got {tiling_blocks}")
        self.launch_mode = launch_mode
        self.streams = streams
        self._tiling_pool = device.memory.allocate(tiling_blocks * _TILING_BLOCK_BYTES, fill=0)

    @property
    def streams(self) -> Sequence[Stream | None]:
        """An operation launches on the one at its `stream_id`."""
        return self._streams

    @streams.setter
    def streams(self, streams: Sequence[Stream | None]) -> None:
        if isinstance(streams, Stream):
            raise TypeError("Expected a list of streams, got one stream. Pass [stream].")
        if not streams:
            raise NO_STREAMS.error("A context needs at least one stream, got none")
        self._streams = tuple(streams)

    def stream(self, stream_id: int) -> Stream | None:
        return self._streams[stream_id] if 0 <= stream_id < len(self._streams) else None


class _DefaultContext(Context):
    """Its one stream is whichever is current."""

    def stream(self, stream_id: int) -> Stream | None:
        default = super().stream(stream_id)
        return default and default.current.get()


_defaults: weakref.WeakKeyDictionary[Device, Context] = weakref.WeakKeyDictionary()
_defaults_lock = freed_in_child(threading.Lock())


def default_context(device: Device) -> Context:
    if known := _defaults.get(device):
        return known
    with _defaults_lock:
        if device not in _defaults:
            _defaults[device] = _DefaultContext(device, streams=[device.default_stream])
        return _defaults[device]
