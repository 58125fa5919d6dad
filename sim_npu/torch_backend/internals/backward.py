"""Running each step of a backward pass on the stream of its forward step.

PyTorch's engine would ask the device's C++ guard, which for a device written in Python always
names the default stream. So changes of stream are noted against the count of autograd's nodes.
"""

import bisect
import threading
import weakref

from sim_npu.device import Stream
from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend.internals import private
from sim_npu.verdict.callers import in_backward

_REMEMBERED = 256
"""Changes of stream between which a thread made nodes."""


class _History:
    """One thread's streams. Each thread counts its own nodes, from 0."""

    def __init__(self, default: Stream) -> None:
        self.changes: list[tuple[int, Stream]] = [(0, default)]
        self.made = 0
        """How many nodes it had made when it last used the device."""
        self.old = private.nodes_made()
        """How many of those came before its last backward pass, or before any change of stream."""

    def change(self, stream: Stream) -> None:
        changes = self.changes
        while changes and changes[-1][0] >= self.made:
            changes.pop()
        if not changes or changes[-1][1] is not stream:
            changes.append((self.made, stream))
        del changes[:-_REMEMBERED]

    def stream_of(self, number: int) -> Stream:
        index = bisect.bisect_right(self.changes, number, key=lambda change: change[0])
        if not index:
            raise UnsupportedError(
                "A backward pass must run each step on the stream of its forward step, and the "
                f"stand-in remembers only the last {_REMEMBERED} changes of stream. Call "
                "backward() sooner, or change streams less often."
            )
        return self.changes[index - 1][1]


def _only(streams: set[Stream], what: str) -> Stream:
    if len(streams) > 1:
        raise UnsupportedError(
            f"The stand-in cannot tell which thread {what}, and the threads use different streams "
            f"({', '.join(sorted(str(each.id) for each in streams))}). Use autograd from one "
            "thread, or on one stream."
        )
    return streams.pop()


class _Redirect:
    """Gives a device's current stream in place of the thread's own."""

    def __init__(self, default: Stream) -> None:
        self._default, self._local = default, threading.local()
        self._living: weakref.WeakValueDictionary[int, _History] = weakref.WeakValueDictionary()
        self._makers: list[_History] = []
        """Of the threads that have made nodes, which may outlive them."""
        self._pass = -1
        self._visited: list[Stream] = []
        """The streams of this pass, each ordered after the one before."""
        self._own: dict[int, Stream] = {}
        self._fresh = range(0)
        """The nodes that the thread that began this pass has made since its last."""

    def history(self) -> _History:
        """This thread's, brought up to date."""
        try:
            history = self._local.history
        except AttributeError:
            history = self._local.history = _History(self._default)
            self._living[threading.get_ident()] = history
        if (made := private.nodes_made()) > history.made:
            if not history.made:
                self._makers.append(history)
            history.made = made
        return history

    def __call__(self, own: Stream) -> Stream:
        if (number := private.backward_pass()) < 0:
            self.history()
            return own
        if (node := private.backward_node()) is None:
            return own
        if number != self._pass:
            self._begin()
            self._pass, self._own = number, {}
            private.after_backward(self._join)
        if self._own.setdefault(threading.get_ident(), own) is not own:  # A hook has chosen it.
            return own
        made = private.number_of(node)
        makers = [each for each in self._makers if made < each.made]
        if made in self._fresh:  # It is taken for the caller's, and not for another's old one.
            makers = [each for each in makers if each is self._caller or made >= each.old]
        if streams := {each.stream_of(made) for each in makers}:
            forward = _only(streams, "ran the forward step of this backward step")
            if forward.recording is self._visited[-1].recording:
                self._visit(forward)
        return self._visited[-1]

    def _begin(self) -> None:
        """On the stream of the thread that called `backward`, and that waits for the engine's."""
        callers = in_backward().keys() - {threading.get_ident()} or {threading.get_ident()}
        known = [self._living.get(thread) or _History(self._default) for thread in callers]
        self._visit(_only({each.changes[-1][1] for each in known}, "began this backward pass"))
        caller = self._caller = known[0]
        self._fresh, caller.old = range(caller.old, caller.made), caller.made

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
        current.redirect.history().change(stream)
