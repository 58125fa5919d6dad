"""Where the sources, or the destinations, of a batch of copies lie."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from sim_npu.device.tasks.task import MOVE, OVERWRITE, WRITE, Operand
from sim_npu.errors import Check, SanitizerError
from sim_npu.tensor import lazy
from sim_npu.tensor.borrowed import BorrowedBuffer
from sim_npu.tensor.extent import Extent
from sim_npu.tensor.footprint import Footprint
from sim_npu.tensor.marked import marked_runs
from sim_npu.tensor.shadow import Mark
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.refusals import BAD_ADDRESS, HOST_RELEASED, WRONG_DIRECTION
from sim_npu.torch_backend.tensors import transfers
from sim_npu.torch_backend.tensors.addresses import AllDevices
from sim_npu.torch_backend.tensors.raw import access
from sim_npu.torch_backend.tensors.raw.holders import Holder, Holders
from sim_npu.torch_backend.tensors.raw.marks import NO_RUNS, HostMarks, Runs
from sim_npu.verdict.callers import caller


class Side(NamedTuple):
    """The spans of addresses that a batch reads, or that it `writes`."""

    call: str
    starts: np.ndarray
    stops: np.ndarray
    writes: bool
    numbers: np.ndarray | None
    """Their places in the caller's lists, if it gave lists."""

    @property
    def label(self) -> str:
        return "destination" if self.writes else "source"

    def wrong(self, check: Check, at: int, problem: str) -> SanitizerError:
        """There is no going on in any mode: the copy would spoil or end this process."""
        start, number = int(self.starts[at]), "" if self.numbers is None else f" {self.numbers[at]}"
        span = f"{self.label}{number}, {int(self.stops[at]) - start} bytes at {start:#x}"
        finding = check.finding(f"{self.call} at {caller()}: {span}, {problem}")
        return backend.device().sanitizer.fatal(finding)

    def check_end(self, at: np.ndarray, start: int, stop: int, what: str) -> None:
        if len(over := at[self.stops[at] > stop]):
            problem = f"ends {self.stops[over[0]] - stop} bytes past {what} of {stop - start} bytes"
            raise self.wrong(BAD_ADDRESS, over[0], problem)

    def rows(self, at: np.ndarray, base: int) -> tuple[Extent, Footprint]:
        """Some of its spans, counted from `base`."""
        starts, stops = self.starts[at] - base, self.stops[at] - base
        first = int(starts.min())
        return Extent(first, int(stops.max()) - first), Footprint.of(starts, stops)


class _Devices:
    def __init__(self, *, vacancies: bool = True) -> None:
        """With `vacancies`, the segments of dead tensors count too."""
        self._live = AllDevices()
        self._vacant_in = [backend.device(index).memory for index in self._live.order if vacancies]

    def find(self, address: int) -> BorrowedBuffer | None:
        if vacancy := next(filter(None, (x.vacancy_at(address) for x in self._vacant_in)), None):
            return vacancy
        place = self._live.find(address)
        return place.owner if place and isinstance(place.owner, BorrowedBuffer) else None


def _is_dropped(buffer: BorrowedBuffer) -> bool:
    lease = buffer.lease
    return lease is not None and lease.dropped_at is not None and not lease.in_pool


class OnDevice:
    def __init__(self, side: Side, *, blocks: bool) -> None:
        """An allocator backs its segments up with a copy that `blocks`, dead ones too."""
        self.side = side
        self._parts: list[tuple[BorrowedBuffer, int, np.ndarray]] = []
        """Each allocation, its address, and the copies that lie in it."""
        left, devices = np.argsort(side.starts), _Devices(vacancies=blocks)
        ordered = side.starts[left]
        while len(left):
            if (root := devices.find(int(ordered[0]))) is None or _is_dropped(root):
                raise self._missing(left[0])
            base = root.memory.ctypes.data
            count = ordered.searchsorted(base + root.nbytes)
            place = root.shadow.allocated_at
            what = f"a tensor{place and ' allocated at '}{place}{place and ','}"
            side.check_end(left[:count], base, base + root.nbytes, what)
            self._parts.append((root, base, left[:count]))
            left, ordered = left[count:], ordered[count:]

    def _missing(self, at: int) -> SanitizerError:
        address, holders = int(self.side.starts[at]), backend.state(Holders)
        holders.search(np.array([address]))
        if holders.known(address):
            return self.side.wrong(
                WRONG_DIRECTION, at, "should be on the device, but is on the host"
            )
        return self.side.wrong(BAD_ADDRESS, at, "lies in no live allocation of the device")

    def operands(self) -> Iterator[Operand]:
        for root, base, at in self._parts:
            extent, rows = self.side.rows(at, base)
            whole = len(rows.spans[0]) == 1
            role = (OVERWRITE if whole else WRITE) if self.side.writes else MOVE
            yield Operand(root.part(extent), role, None if whole else rows, self.side.label)

    def read_marks(self) -> Runs:
        found = [NO_RUNS]
        for root, base, at in self._parts:
            if root.shadow.may_hold:
                starts, stops = self.side.starts[at] - base, self.side.stops[at] - base
                runs = marked_runs(root.shadow, starts, stops)
                runs[:, 1:3] -= starts[runs[:, :1]]
                runs[:, 0] = at[runs[:, 0]]
                origin = backend.state(HostMarks).number(root.shadow.origin)
                found.append(np.column_stack((runs, origin * (runs[:, 3] & Mark.POISON))))
        return np.concatenate(found)

    def release_pages(self) -> None:
        """Before a vast copy, which then writes only what is not zero."""
        for root, base, at in self._parts:
            for start, stop in zip(self.side.starts[at], self.side.stops[at], strict=True):
                if lazy.is_worthwhile(stop - start):
                    root.part(Extent(int(start - base), int(stop - start))).zero()

    def write_marks(self, runs: Runs, unsent: np.ndarray) -> None:
        part_of = np.zeros(len(self.side.starts), np.int64)
        for number, (_, _, at) in enumerate(self._parts):
            part_of[at] = number
        spans, parts = runs[:, 1:3] + self.side.starts[runs[:, :1]], part_of[runs[:, 0]]
        for number, (root, base, at) in enumerate(self._parts):
            shadow, own = root.shadow, parts == number
            if shadow.may_hold:
                shadow.write_spans(*self.side.rows(at, base)[1].spans, Mark.WRITTEN)
            for start, stop in (spans[own & unsent] - base).tolist():
                root.part(Extent(start, stop - start)).poison()
            for mark in np.unique(runs[own, 3]).tolist():
                starts, stops = (spans[own & (runs[:, 3] == mark)] - base).T
                shadow.write_spans(starts, stops, mark)
            if origin := runs[own, 4].max(initial=0):
                shadow.origin = backend.state(HostMarks).origins[origin]


class OnHost:
    def __init__(self, side: Side) -> None:
        self.side = side
        self.parts: list[tuple[Holder, np.ndarray]] = []
        """The copies that lie in each storage."""
        self._loose = np.ones(len(side.starts), bool)
        """Those that lie in none, as in a NumPy array."""
        holders, left = backend.state(Holders), np.argsort(side.starts)
        if len(unknown := self._place(left)):
            if len(addresses := holders.glance(side.starts[unknown])):
                self._check_off_device(addresses)
                holders.search(addresses)
            for at in self._place(unknown):
                if holder := holders.ending_at(int(side.starts[at])):
                    self._add(holder, np.array([at]))
        self._check_mapped(BAD_ADDRESS)

    def _check_off_device(self, addresses: np.ndarray) -> None:
        for address in filter(_Devices().find, addresses.tolist()):
            at = int((self.side.starts == address).argmax())
            problem = "should be on the host, but is on the device"
            raise self.side.wrong(WRONG_DIRECTION, at, problem)

    def _place(self, left: np.ndarray) -> np.ndarray:
        """Of these copies, in order of address, returns those that start in no known storage."""
        holders, ordered, unknown = backend.state(Holders), self.side.starts[left], []
        while len(left):
            holder = holders.known(int(ordered[0]))
            count = ordered.searchsorted(holder.stop) if holder else 1
            if holder:
                self._add(holder, left[:count])
            else:
                unknown.append(left[0])
            left, ordered = left[count:], ordered[count:]
        return np.array(unknown, np.int64)

    def _add(self, holder: Holder, at: np.ndarray) -> None:
        """A tensor that only borrows its memory may have a part of something larger."""
        if holder.owns or holder.start in backend.state(Holders).registered:
            self.side.check_end(at, holder.start, holder.stop, "a CPU tensor's storage")
        if len(at := at[self.side.stops[at] <= holder.stop]):
            self.parts.append((holder, at))
            self._loose[at] = False

    def _check_mapped(self, check: Check) -> None:
        side = self.side
        if self._loose.any() or not all(holder.owns for holder, _ in self.parts):
            for at in np.flatnonzero(
                ~access.reachable(side.starts, side.stops, writes=side.writes)
            ):
                verb = "write" if side.writes else "read"
                raise side.wrong(check, int(at), f"is not memory that this process can {verb}")

    def check_still_there(self) -> None:
        for holder, at in self.parts:
            if holder.owns and holder.storage() is None:
                raise self.side.wrong(HOST_RELEASED, at[0], "has been freed since it was queued")
        self._check_mapped(HOST_RELEASED)

    def pageable(self) -> np.ndarray:
        found = ~backend.state(Holders).are_registered(self.side.starts, self.side.stops)
        for holder, at in self.parts:
            found[at] &= not holder.is_pinned
        return np.flatnonzero(found)

    def tensors(self) -> Iterator[tuple[torch.Tensor, Footprint, Holder, np.ndarray]]:
        """For each storage, the bytes from the first that is used to the last, and those used."""
        for holder, at in self.parts:
            if (storage := holder.storage()) is not None:
                (first, nbytes, _), rows = self.side.rows(at, holder.start)
                yield transfers.bytes_of(storage, first, first + nbytes), rows, holder, at

    def read_marks(self) -> Runs:
        return backend.state(HostMarks).read(self.side.starts, self.side.stops)
