"""Running each step of a backward pass on the stream of its forward step.

PyTorch's engine would ask the device's C++ guard, which for a device written in Python always
names the default stream. So changes of stream are noted against the count of autograd's nodes.
"""

import bisect
import threading

from sim_npu.device import Stream
from sim_npu.torch_backend import private

_REMEMBERED = 256
"""Changes of stream between which nodes were made. Older nodes run on the stream of the last."""
_LEAF = 2**64 - 1


class _Redirect:
    """Gives a device's current stream in place of the thread's own."""

    def __init__(self, default: Stream) -> None:
        self.changes: list[tuple[int, Stream]] = [(0, default)]
        self._pass = -1
        self._visited: list[Stream] = []
        """The streams of this pass, each ordered after the one before."""
        self._own: dict[int, Stream] = {}

    def __call__(self, own: Stream) -> Stream:
        if (number := private.backward_pass()) < 0 or (node := private.backward_node()) is None:
            return own
        if number != self._pass:
            self._pass, self._own = number, {}
            self._visit(self.changes[-1][1])
            private.after_backward(self._join)
        if self._own.setdefault(threading.get_ident(), own) is not own:  # A hook has chosen it.
            return own
        made = private.number_of(node)
        index = bisect.bisect_right(self.changes, made, key=lambda change: change[0]) - 1
        if index >= 0 and made != _LEAF:
            forward = self.changes[index][1]
            if forward.recording is self._visited[-1].recording:
                self._visit(forward)
        return self._visited[-1]

    def _visit(self, stream: Stream) -> None:
        if stream not in self._visited[-1:]:
            for last in self._visited[-1:]:
                stream.wait_stream(last)
            self._visited.append(stream)

    def _join(self) -> None:
        visited, self._visited, self._pass = self._visited, [], -1
        for stream in dict.fromkeys(visited):
            if stream is not visited[-1]:
                stream.wait_stream(visited[-1])


def note_change(stream: Stream) -> None:
    """`stream` has become this thread's."""
    if private.backward_pass() < 0:
        current = stream.current
        if not isinstance(current.redirect, _Redirect):
            current.redirect = _Redirect(current.default)
        changes, count = current.redirect.changes, private.nodes_made()
        while changes and changes[-1][0] >= count:
            changes.pop()
        changes.append((count, stream))
        del changes[:-_REMEMBERED]
