"""Runs a group's collectives between its processes, in threads, and explains a wait that fails.

Ranks first tell each other their intent, and move data only if they agree: Gloo would abort the
process otherwise. A host that has waited a while says so in the store, which shows up deadlocks.
"""

import collections
import contextlib
import datetime
import functools
import json
import math
import multiprocessing.util
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from sim_npu.device.sanitizer.reports import Sanitizer
from sim_npu.errors import Finding, SanitizerError
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.distributed import waits
from sim_npu.torch_backend.distributed.agreement import Agreement, Intent
from sim_npu.torch_backend.distributed.checks import ABSENT
from sim_npu.torch_backend.distributed.marks import Marks
from sim_npu.torch_backend.distributed.moves import Move, Parts
from sim_npu.torch_backend.internals import groups

_DEFAULT_SECONDS = 600
_PATIENCE = 0.5
"""Seconds between looks at what the other ranks wait for."""
_FOREVER = datetime.timedelta(days=7)

Lane = tuple[int, ...]
"""Calls in one lane pair up in order: `()` has the collectives, and `(source, target)` messages."""
Pause = Callable[[], object]
"""Lets a moment pass."""


@dataclass(eq=False)
class Job:
    lane: Lane
    channel: str
    number: int
    intent: Intent
    move: Move
    marks: Marks
    sanitizer: Sanitizer
    awaited: int | None = None
    """The rank that it last needed to hear from."""
    moved: Future[bool] = field(default_factory=Future)
    """Whether the ranks agreed, and so the data has been moved."""


def time_limit(timeout: datetime.timedelta | None) -> float:
    text = os.environ.get("HCCL_EXEC_TIMEOUT") or "0"
    if not text.replace(".", "", 1).isdecimal():
        raise ValueError(f"Expected HCCL_EXEC_TIMEOUT in seconds, got {text[:80]!r}.")
    return min(float(text) or _DEFAULT_SECONDS, (timeout or _FOREVER).total_seconds())


class Link:
    """`ranks` are the group's in the world, and `key` names it alike on every one.

    It listens on the `host` address, or else where Gloo's own settings say.
    """

    def __init__(
        self, store: Any, rank: int, ranks: list[int], key: str, limit: float, host: str = ""
    ) -> None:
        self.rank, self.ranks, self._key, self._limit = rank, ranks, key, limit
        self.name = f"group {ranks}"
        self._store = store
        while isinstance(self._store, dist.PrefixStore):
            self._store = self._store.underlying_store
        self._waits, self._agreement = backend.state(waits.Waits), Agreement(self.name, ranks, rank)
        self._meet(store, "here")
        self.gloo = groups.gloo(store, rank, len(ranks), _FOREVER, host)
        # A rank that left at once would break the connections that another is still making.
        with contextlib.suppress(dist.DistError):  # The store goes with the rank that serves it.
            self._meet(store, "connected")
        self._jobs: dict[Lane, collections.deque[Job]] = collections.defaultdict(collections.deque)
        self._workers: dict[Lane, tuple[queue.SimpleQueue[Job | None], threading.Thread]] = {}
        self._header_bytes = 4096 + 48 * len(ranks)
        self._failure: Finding | None = None
        self._unraised: dict[Job, SanitizerError] = {}
        """What the workers have reported, until the host waits for that job or the group ends."""
        self.close = multiprocessing.util.Finalize(None, self._close, exitpriority=1)

    def _meet(self, store: Any, stage: str) -> None:
        store.set(f"{stage}/{self.rank}", "")
        deadline = time.monotonic() + self._limit
        for peer, rank in enumerate(self.ranks):
            while not store.check([f"{stage}/{peer}"]):
                if time.monotonic() > deadline:
                    problem = f"Rank {rank} has not made {self.name} after {self._limit:g} s"
                    raise backend.first().sanitizer.fatal(ABSENT.finding(problem))
                time.sleep(0.005)

    # The host's side.

    def start(self, lane: Lane, intent: Intent, move: Move, marks: Marks) -> Job:
        channel, issued = f"{self._key}{lane}", self._waits.issued
        job = Job(lane, channel, issued[channel], intent, move, marks, backend.first().sanitizer)
        issued[channel] += 1
        if lane not in self._workers:
            inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
            thread = threading.Thread(None, self._work, waits.WORKER, [inbox], daemon=True)
            self._workers[lane] = inbox, thread
            thread.start()
        self._jobs[lane].append(job)
        self._workers[lane][0].put(job)
        return job

    def wait(self, job: Job, seconds: float = math.inf, pause: Pause | None = None) -> bool:
        """Blocks until it has ended or never can, unless the seconds are over before."""
        begun = looked = time.monotonic()
        needs, thread, grace = self._waits.needs, threading.get_ident(), 0.0
        needs[thread] = None
        try:
            while not (self._failure or job.moved.done()):
                if (now := time.monotonic()) >= begun + seconds:
                    return False
                if now >= looked + min(_PATIENCE, self._limit):
                    # A wait that ends by itself is in no deadlock.
                    grace = self._look(job, now - begun, grace) if seconds == math.inf else 0
                    looked = now
                pause() if pause else wait([job.moved], min(0.05, begun + seconds - now))
            return True
        finally:
            blocked, needs[thread] = needs[thread], None
            if blocked:
                self._tell("waiting", self._waits.told(stuck=False))

    def _look(self, job: Job, waited: float, grace_before: float) -> float:
        """Fails if the wait is hopeless. Gives the grace, since one look can miss a busy thread."""
        head = next(iter(self._jobs[job.lane].copy()), None)
        if not head or head.awaited is None:
            return grace_before
        call, late = f"{head.intent} on {self.name}", waited > self._limit
        need = waits.Need(self.ranks[head.awaited], head.channel, head.number, call)
        self._waits.needs[threading.get_ident()] = need
        grace = self._waits.grace()
        self._tell("waiting", told := self._waits.told(stuck=waited >= max(grace, grace_before)))
        ask = functools.partial(self._ask, "waiting")
        if finding := waits.deadlock(self.ranks[self.rank], told, ask, late=late):
            self._fail(finding)
        elif late:
            self._fail(self._absent(head, head.awaited, f"has not arrived after {self._limit:g} s"))
        return grace

    def finish(self, job: Job, pause: Pause | None = None) -> bool:
        """Blocks until it has ended, and gives whether it has `moved`.

        Raises `SanitizerError`, whatever the mode, if it never can end.
        """
        self.wait(job, pause=pause)
        if job.moved.done():
            try:
                return job.moved.result()
            except _Gone as gone:
                if not self._failure:
                    theirs = self._ask("failure", self.ranks[gone.peer])
                    absent = self._absent(job, gone.peer, "has exited or left it")
                    self._fail(Finding(*theirs) if theirs else absent)
        assert self._failure
        raise job.sanitizer.fatal(self._failure)

    def raise_for(self, job: Job) -> None:
        """Raises what its findings would have, had the host been the one to report them."""
        if job in self._unraised:
            raise self._unraised.pop(job)

    def _absent(self, job: Job, peer: int, what: str) -> Finding:
        waiting = f"Rank {self.ranks[self.rank]} waits on {self.name} in {job.intent}"
        return ABSENT.finding(f"{waiting}, but rank {self.ranks[peer]} {what}")

    def _fail(self, finding: Finding) -> None:
        """Hangs up, which wakes this process's threads and the other ranks."""
        self._failure = finding
        self._tell("failure", [finding.rule, finding.severity, finding.message])
        for peer in range(len(self.ranks)):  # Gloo closes its connections when a wait times out.
            with contextlib.suppress(RuntimeError):
                if peer != self.rank:
                    self.gloo.recv([_bytes(1)], peer, 7).wait(datetime.timedelta(milliseconds=1))

    def _tell(self, topic: str, value: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The store goes with the rank that serves it.
            self._store.set(f"sim-npu/{topic}/{self.ranks[self.rank]}", json.dumps(value))

    def _ask(self, topic: str, rank: int) -> Any:
        with contextlib.suppress(RuntimeError):
            if self._store.check([key := f"sim-npu/{topic}/{rank}"]):
                return json.loads(self._store.get(key))
        return None

    def _close(self) -> None:
        """Lets what was sent arrive, unless the process is ending on an error."""
        try:
            for jobs in [] if self._failure or hasattr(sys, "last_value") else self._jobs.values():
                for job in jobs.copy():
                    self.finish(job)
        finally:
            if any(self._jobs.values()) and not self._failure:
                self._fail(ABSENT.finding(f"Rank {self.ranks[self.rank]} has left {self.name}"))
            for inbox, thread in self._workers.values():
                inbox.put(None)
                thread.join(_PATIENCE)
            for lane in self._workers:
                del self._waits.issued[f"{self._key}{lane}"]
            del self.gloo
        unraised, self._unraised = self._unraised, {}
        for job, error in () if hasattr(sys, "last_value") else unraised.items():
            # A message's mismatch is raised where it is received, and a cleared one nowhere.
            standing = any(each.rule == error.findings[0].rule for each in job.sanitizer.findings)
            if standing and job.intent.call != "send":
                raise error

    # The workers' side.

    def _work(self, inbox: "queue.SimpleQueue[Job | None]") -> None:
        while job := inbox.get():
            try:
                with torch.inference_mode():
                    moved = self._run(job)
            except Exception as error:
                self._jobs[job.lane].popleft()
                job.moved.set_exception(error)
            else:
                self._jobs[job.lane].popleft()
                job.moved.set_result(moved)
            del job  # It holds the tensors.

    def _run(self, job: Job) -> bool:
        peers = [peer for peer in job.lane or range(len(self.ranks)) if peer != self.rank]
        tag = job.number % 2**24 * 8 + (2 + 2 * (job.lane[0] > job.lane[1]) if job.lane else 0)
        intent = job.intent._replace(poison=job.marks.origin())
        text = json.dumps(intent).encode().ljust(self._header_bytes)
        mine = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        theirs = {peer: _bytes(len(text)) for peer in peers}
        self.exchange(dict.fromkeys(peers, mine), theirs, tag, job)
        intents = {peer: Intent(*json.loads(x.numpy().tobytes())) for peer, x in theirs.items()}
        intents[self.rank] = intent
        findings = list(self._agreement.compare(intents))
        try:
            # Now, since the host may never wait for it.
            job.sanitizer.report([finding.placed(job.intent.place) for finding in findings])
        except SanitizerError as error:
            self._unraised[job] = error.with_traceback(None)
        if any(finding.severity == "error" for finding in findings):
            return False
        try:
            job.move.run(self, tag + 1)
            origins = {peer: each.poison for peer, each in intents.items() if each.poison}
            job.marks.carry(self, tag + 1, origins)
        except RuntimeError as error:  # Gloo's own collectives do not say who has gone.
            raise _Gone(next(filter(self._is_gone, peers), peers[0])) from error
        if job.lane:  # A send ends with a receipt, since an exit could drop what is buffered.
            receipt = {peers[0]: _bytes(1).zero_()}
            sides = ({}, receipt) if job.lane[0] == self.rank else (receipt, {})
            with contextlib.suppress(_Gone):
                self.exchange(*sides, tag + 1)
        return True

    def _is_gone(self, peer: int) -> bool:
        try:
            self.gloo.recv([_bytes(1)], peer, 6)
        except RuntimeError:
            return True
        return False

    def exchange(self, sends: Parts, receives: Parts, tag: int, job: Job | None = None) -> None:
        """Sends and receives contiguous host tensors, by rank."""
        works, peer = [], 0
        try:
            for post, tensors in ((self.gloo.recv, receives), (self.gloo.send, sends)):
                for peer, tensor in tensors.items():
                    if tensor.numel():
                        works.append((peer, post([tensor.view(-1).view(torch.uint8)], peer, tag)))
            for peer, work in works:
                if job:
                    job.awaited = peer
                work.wait()
        except RuntimeError as error:
            raise _Gone(peer) from error


class _Gone(Exception):
    def __init__(self, peer: int) -> None:
        self.peer = peer


def _bytes(count: int) -> torch.Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")
