"""Who waits for whom. A rank that has waited a while says so, and others look for a deadlock."""

import collections
import math
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from sim_npu.errors import Finding
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.distributed.checks import DEADLOCK
from sim_npu.verdict.callers import threads

WORKER = "sim-npu-hccl"
_IDLE, _BACKGROUND = 1.0, 20.0
"""Seconds in which a thread may yet start a call: one that waits for another, and a daemon."""
_WAITING = {
    "threading": ("wait", "join", "_wait_for_tstate_lock", "_shutdown"),
    "concurrent.futures.thread": ("_worker",),
    "sim_npu.torch_backend.internals.backward": ("run_backward",),
}


class Need(NamedTuple):
    """That rank `peer` of the world starts the call of this `number` in a `channel`."""

    peer: int
    channel: str
    number: int
    call: str


def _is_idle(frame: FrameType) -> bool:
    """Whether only another thread can wake it."""
    waits = frame.f_code.co_name in _WAITING.get(frame.f_globals.get("__name__", ""), ())
    return waits and frame.f_locals.get("timeout") in (None, -1)


class Waits(backend.State):
    """This process's, over all its groups."""

    lasting = True

    def __init__(self) -> None:
        self.issued: collections.Counter[str] = collections.Counter()
        """How many calls it has started in each lane of each group."""
        self.needs: dict[int, Need | None] = {}
        """For each thread that has waited for a call, what blocks it now."""

    def grace(self) -> float:
        """For how many seconds the threads that are not blocked may yet start a call."""
        known, seconds = {each.ident: each for each in threading.enumerate()}, 0.0
        for ident, frame in threads().items():
            thread = known.get(ident)
            if self.needs.get(ident) or (thread and thread.name.startswith("sim-npu")):
                continue
            background = ident not in self.needs and (thread is None or thread.daemon)
            busy = _BACKGROUND if background else math.inf
            seconds = max(seconds, _IDLE if _is_idle(frame) else busy)
        return seconds

    def told(self, *, stuck: bool) -> dict[str, Any] | None:
        """What to tell the other ranks. It is `stuck` if no thread will start another call."""
        needs = [each for each in list(self.needs.values()) if each]
        return {"needs": needs, "issued": dict(self.issued), "stuck": stuck} if needs else None


def deadlock(rank: int, own: Any, ask: Callable[[int], Any], *, late: bool) -> Finding | None:
    """Follows what each rank has told. Once it is `late`, other threads are no longer hoped for."""
    told, unseen, lines, in_cycle = {rank: own}, [rank], [], False
    while unseen:
        if not (told[waiter := unseen.pop()]["stuck"] or late):
            return None
        for peer, channel, number, call in told[waiter]["needs"]:
            if peer not in told:
                told[peer] = ask(peer)
                unseen.append(peer)
            if not told[peer] or told[peer]["issued"].get(channel, 0) > number:
                return None
            in_cycle |= peer == rank
            lines.append((waiter, f"\n  rank {waiter} waits for rank {peer} in {call}"))
    if not in_cycle:
        return None  # Those in it will say so.
    calls = "".join(line for _, line in sorted(lines))
    return Finding(DEADLOCK.name, "error", f"{DEADLOCK.text} {DEADLOCK.fix}{calls}\n")
