"""Recordings: tasks captured from a stream, with their buffers and host data frozen."""

from typing import TYPE_CHECKING

from sim_npu.device.scheduler import captured_stream
from sim_npu.device.tasks import Task

if TYPE_CHECKING:
    from sim_npu.device.stream import Stream


class Recording:
    """What a capture recorded. A replay reads the same buffers as they are then."""

    def __init__(self, stream: "Stream") -> None:
        self.tasks: list[Task] = []
        self.streams = [stream]
        """The streams that are still feeding it; none once the capture has ended."""
        self._origin = stream

    def join(self, stream: "Stream") -> None:
        """Captures another stream's work too. A replay runs all of it in the order queued."""
        if self.streams and stream.recording is None:
            stream.recording = self
            self.streams.append(stream)

    def replay(self, stream: "Stream | None" = None) -> None:
        """Queues the tasks on `stream`, by default the current one, and returns at once."""
        if self.streams:
            raise captured_stream("replay its recording")
        stream = stream or self._origin.current.get()
        if stream.recording:
            stream.recording.tasks += self.tasks
        else:
            stream.scheduler.submit(stream.queue, self.tasks, replayed=True)
