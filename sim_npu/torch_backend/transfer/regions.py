"""The memory that an engine has registered, and where a transfer's addresses lie."""

import bisect
import operator
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sim_npu.device.sanitizer.sleeping import Slept
from sim_npu.errors import Finding
from sim_npu.tensor import Buffer
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.tensors.addresses import AllDevices, Place
from sim_npu.torch_backend.transfer import checks
from sim_npu.verdict.callers import caller

_start = operator.attrgetter("start")


class Region(NamedTuple):
    start: int
    nbytes: int
    place: Place | None
    """The allocation, unless it is the host's. This keeps its bytes, so a peer's write is safe."""
    registered_at: str

    @property
    def buffer(self) -> Any:
        return self.place and self.place.owner

    def released(self, how: str) -> Finding:
        region = f"The {self.nbytes} bytes that were registered at {self.registered_at}"
        return checks.RELEASED.finding(f"{region} are {how}, and a peer can still reach them")


class Run(NamedTuple):
    """Adjacent bytes of a transfer."""

    start: int
    nbytes: int
    place: Place | None
    registered: bool

    def __str__(self) -> str:
        return f"{self.nbytes} bytes at {self.start:#x}"


class DeviceMemory(AllDevices):
    """For a thread that is running no task, and so lacks the scheduler's lock."""

    def find(self, address: int) -> Place | None:
        with backend.first().default_stream.scheduler.lock:
            return super().find(address)


def outruns(who: str, start: int, nbytes: int, place: Place | None) -> Iterator[Finding]:
    if place and (surplus := start + nbytes - place.start - place.nbytes) > 0:
        yield checks.OUTRUN.finding(
            f"{who} is given {nbytes} bytes at {start:#x}, which end {surplus} bytes past their "
            f"allocation of {place.nbytes}"
        )


class Regions:
    """One engine's. A store has its own, unless it is given an engine."""

    def __init__(self) -> None:
        self._by_start: dict[int, Region] = {}
        self.managed: dict[int, Region] = {}
        """Host memory that Mooncake has handed out, from a region of its own."""
        self.answering: set[threading.Thread] = set()
        """Each is the far end of a peer's transfer."""
        self.over_ascend = False
        """Whether even the host's memory must be registered."""

    def __iter__(self) -> Iterator[Region]:
        return iter([*self._by_start.values()])

    def check_new(self, who: str, regions: Sequence[Region]) -> Iterator[Finding]:
        for region in regions:
            start, place = region.start, region.place
            if place and isinstance(region.buffer.freed_at, Slept):
                yield checks.RELEASED.finding(f"{who} is given {region.buffer.freed_at.tensor()}")
            over_hccs = place and os.environ.get("HCCL_INTRA_ROCE_ENABLE") != "1"
            if over_hccs and (past := start % checks.ALIGNMENT):
                problem = f"{who} is given {start:#x}, which is {past} bytes past a 2 MiB boundary"
                yield checks.MISALIGNED.finding(problem)
        count = len({each.start for each in (*backend.state(Engines).regions(), *regions)})
        if count > checks.MOST_REGIONS:
            problem = f"{who} makes {count} regions, and a process may have {checks.MOST_REGIONS}"
            yield checks.TOO_MANY.finding(problem)

    def add(self, regions: Sequence[Region]) -> None:
        for region in regions:
            self._by_start[region.start] = region
            if region.place and _before_sleep not in (hooks := region.buffer.owner.on_release):
                hooks.append(_before_sleep)

    def remove(self, starts: Sequence[int]) -> None:
        for start in starts:
            self._by_start.pop(start, None)

    def check_alive(self) -> Iterator[Finding]:
        """Asked whenever the engine is used. An engine that is done may let go in any order."""
        for region in self:
            if (lease := region.place and region.buffer.lease) and lease.dropped_at is not None:
                yield region.released("freed")

    def locate(self, starts: Sequence[int], sizes: Sequence[int]) -> list[Run]:
        return self.locate_each([starts], [sizes])[0]

    def locate_each(
        self, starts: Sequence[Sequence[int]], sizes: Sequence[Sequence[int]]
    ) -> list[list[Run]]:
        known, elsewhere = sorted((*self, *self.managed.values()), key=_start), DeviceMemory()

        def run(start: int, nbytes: int) -> Run:
            count = bisect.bisect_right(known, start, key=_start)
            if count and start + nbytes <= (region := known[count - 1]).start + region.nbytes:
                return Run(start, nbytes, region.place, True)
            return Run(start, nbytes, elsewhere.find(start), False)

        groups = (zip(*each, strict=True) for each in zip(starts, sizes, strict=True))
        return [[run(start, nbytes) for start, nbytes in each if nbytes] for each in groups]


def regions_at(starts: Sequence[int], sizes: Sequence[int]) -> list[Region]:
    memory, line = DeviceMemory(), caller()
    return [Region(x, n, memory.find(x), line) for x, n in zip(starts, sizes, strict=False)]


class Engines(backend.State):
    lasting = True

    def __init__(self) -> None:
        self.of = weakref.WeakKeyDictionary[Any, Regions]()
        """By Mooncake's own objects."""

    def regions(self) -> list[Region]:
        return [region for regions in {*self.of.values()} for region in regions]


def regions_of(engine: Any) -> Regions:
    return backend.state(Engines).of.setdefault(engine, Regions())


def _before_sleep(buffer: Buffer) -> None:
    regions = (each for each in backend.state(Engines).regions() if each.buffer is buffer)
    backend.first().sanitizer.report([region.released("put to sleep") for region in regions])
