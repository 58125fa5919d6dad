"""Running each step of a backward pass on the device and the stream of its forward step.

PyTorch's engine would ask the device's C++ guard, which for a device written in Python always
names the default stream. So changes of stream are noted against the count of autograd's nodes.
"""

import bisect
import ctypes
import sys
import threading
from typing import Any

import torch

from sim_npu.device import Stream
from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import private

_REMEMBERED = 256
"""Changes of stream between which a thread made nodes."""
_KEY = "sim_npu"
_share, _unshare = torch._C._stash_obj_in_tls, torch._C._remove_obj_from_tls
_is_shared, _shared = torch._C._is_key_in_tls, torch._C._get_obj_in_tls


class _History:
    """One thread's streams on one device. Each thread counts its own nodes, from 0."""

    def __init__(self, default: Stream, is_engines: bool) -> None:
        self.changes: list[tuple[int, Stream]] = [(0, default)]
        self.is_engines = is_engines
        self.made = 0
        """How many nodes it had made when it last used the device."""
        self.old = private.nodes_made()
        """How many of those came before its last backward pass, or before any change of stream.

        For one of the engine's threads, before the step that it is at.
        """
        self.kept = range(0)
        """Those that the engine's thread made in its last pass with `create_graph`."""

    def change(self, stream: Stream) -> None:
        changes = self.changes
        while changes and changes[-1][0] >= self.made:
            changes.pop()
        if not changes or changes[-1][1] is not stream:
            changes.append((self.made, stream))
        del changes[:-_REMEMBERED]

    def stream_of(self, number: int) -> Stream | None:
        """`None` if it has been forgotten."""
        index = bisect.bisect_right(self.changes, number, key=lambda change: change[0])
        return self.changes[index - 1][1] if index else None


class _Redirect:
    """Gives a device's current stream in place of the thread's own."""

    def __init__(self, default: Stream) -> None:
        self.default, self._local = default, threading.local()
        self.makers: list[_History] = []
        """Of the threads that have made nodes, which may outlive them."""

    def history(self) -> _History:
        """This thread's, brought up to date."""
        try:
            history = self._local.history
        except AttributeError:
            is_engines = _is_shared(_KEY) and _shared(_KEY).thread != threading.get_ident()
            history = self._local.history = _History(self.default, is_engines)
        if (made := private.nodes_made()) > history.made:
            if not history.made:
                self.makers.append(history)
            history.made = made
        return history

    def __call__(self, own: Stream) -> Stream:
        if _is_shared(_KEY):
            return _shared(_KEY).walk(self).stream()
        self.history()
        return own


class _Walk:
    """One pass on one device. Each stream that it comes to is ordered after the one before."""

    def __init__(self, whole: "_Pass", redirect: _Redirect, start: Stream | None = None) -> None:
        """`start` is the stream of this thread, if it is the one that begins the pass."""
        self._pass, self._redirect = whole, redirect
        self._start = self._last = start or redirect.default
        self._visited = {self._start: None}
        self._steps: dict[_History, tuple[Any, Stream | None]] = {}
        """The node that each thread is at, and its stream there, once that is known."""
        self._caller, self._fresh = None, range(0)
        """The nodes that the thread that began this pass has made since its last."""
        if start:
            caller = self._caller = redirect.history()
            self._fresh = range(caller.old, caller.made)
            caller.old = caller.old if caller.is_engines else caller.made

    def _forward_streams(self, node: Any) -> set[Stream | None]:
        number, caller, makers = private.number_of(node), self._caller, self._redirect.makers
        found = [each for each in makers if number < each.made and not each.is_engines]
        if number not in self._fresh:
            found = [each for each in makers if number in each.kept] or found
        elif caller and caller.is_engines:
            found = [caller]
        else:  # It is taken for the caller's, and not for another's old one.
            found = [each for each in found if each is caller or number >= each.old]
        return {each.stream_of(number) for each in found} or {self._last}

    def step(self) -> tuple[Any, Stream | None]:
        """Takes this thread to the stream of the node that it runs, if that can be told."""
        history, node = self._redirect.history(), private.backward_node()
        node = None if node is self._pass.outer_node else node  # The callbacks at its end run.
        if history not in self._steps and history.is_engines and self._pass.creates_graph:
            history.kept = range(history.made, sys.maxsize)
        if history not in self._steps or self._steps[history][0] is not node:
            stream, *others = [self.join()] if node is None else self._forward_streams(node)
            if history.is_engines and self._pass.outer_node is None:
                history.old = history.made
            self._steps[history] = node, None
            if stream and not others:
                self.choose(self._visit(stream))
        return self._steps[history]

    def _visit(self, stream: Stream) -> Stream:
        """Gives the stream to go on with, which stays the same at the edge of a capture."""
        if stream is (last := self._last) or stream.recording is not last.recording:
            return last
        stream.wait_stream(last)
        self._last, self._visited[stream] = stream, None
        return stream

    def choose(self, stream: Stream) -> None:
        """It holds until the thread's next step."""
        history = self._redirect.history()
        self._steps[history] = self._steps[history][0], stream
        history.change(stream)

    def stream(self) -> Stream:
        node, stream = self.step()
        if stream:
            return stream
        if None in (streams := self._forward_streams(node)):
            raise UnsupportedError(
                "A backward pass must run each step on the stream of its forward step, and the "
                f"stand-in remembers only the last {_REMEMBERED} changes of stream. Call "
                "backward() sooner, or change streams less often."
            )
        raise UnsupportedError(
            "The stand-in cannot tell which thread ran the forward step of this backward step, "
            f"and the threads use different streams ({', '.join(sorted(map(repr, streams)))}). "
            "Use autograd from one thread, or on one stream."
        )

    def join(self) -> Stream:
        start, others = self._start, list(self._visited)[1:]
        self._last, self._visited = start, {start: None}
        for stream in others:
            start.wait_stream(stream)
        for stream in others:  # The device's engine keeps their gradients' memory from reuse.
            stream.wait_stream(start)
        return start

    def end(self) -> None:
        self.join()
        self._redirect.history().change(self._start)
        self._start.current.stack[-1] = self._start  # A hook on this thread may have set another.
        for history in self._steps:
            if history.kept.stop == sys.maxsize:
                history.kept = range(history.kept.start, history.made)
        self._steps.clear()


class _Pass:
    """One call of `backward()`. PyTorch hands it to whichever thread runs a step."""

    def __init__(self, outer: "_Pass | None", creates_graph: bool) -> None:
        self.thread: int = outer.thread if outer else threading.get_ident()
        self.outer_node, self.creates_graph = private.backward_node(), creates_graph
        self.walks: dict[_Redirect, _Walk] = {}
        for device in list(backend.active.devices.values()):
            if isinstance(redirect := device.default_stream.current.redirect, _Redirect):
                self.walks[redirect] = _Walk(self, redirect, device.current_stream)

    def walk(self, redirect: _Redirect) -> _Walk:
        return self.walks.get(redirect) or self.walks.setdefault(redirect, _Walk(self, redirect))


class Engine(torch._C._ImperativeEngine):
    def __init__(self) -> None:
        self.running: list[_Pass] = []
        self._local = threading.local()

    @private.untraced
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        outer, thread = _shared(_KEY) if _is_shared(_KEY) else None, backend.active.thread
        index, whole = thread.index, _Pass(outer, kwargs.get("create_graph") or any(args[3:4]))
        self.running.append(whole)
        _share(_KEY, whole)
        try:
            return super().run_backward(*args, **kwargs)
        finally:
            _share(_KEY, outer) if outer else _unshare(_KEY)
            self.running.remove(whole)
            thread.index, whole.outer_node = index, None
            while whole.walks:
                whole.walks.popitem()[1].end()

    def begin_step(self) -> None:
        """For the guard, which is asked by operators too. Those leave the device as it is."""
        asking = sys._getframe(1).f_back
        if (asking and asking.f_code is not Engine.run_backward.__code__) or not _is_shared(_KEY):
            return
        if not asking and not vars(self._local):
            # The threads for deeply nested passes would lose their locals after each call.
            self._local.kept = ctypes.pythonapi.PyGILState_Ensure()
        node, whole = private.backward_node(), _shared(_KEY)
        gradients = () if node in (None, whole.outer_node) else node._input_metadata
        if device := next((x.device for x in gradients if x.device.type == "npu"), None):
            backend.active.thread.index = device.index
            if isinstance(redirect := backend.device().default_stream.current.redirect, _Redirect):
                whole.walk(redirect).step()


def install() -> Engine:
    engine = torch.autograd.Variable._execution_engine = Engine()
    return engine


def note_change(stream: Stream) -> None:
    """`stream` has become this thread's."""
    current = stream.current
    if not isinstance(current.redirect, _Redirect):
        current.redirect = _Redirect(current.default)
    if _is_shared(_KEY):
        (walk := _shared(_KEY).walk(current.redirect)).step()
        walk.choose(stream)
    else:
        current.redirect.history().change(stream)
