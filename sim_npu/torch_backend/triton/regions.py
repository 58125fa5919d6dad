"""The memory that a kernel can reach: its arguments, and any tensor whose address it makes."""

import bisect
import collections
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from sim_npu import _shortcuts
from sim_npu.device.memory.allocator import block_size
from sim_npu.tensor import Format
from sim_npu.tensor.borrowed import BorrowedBuffer
from sim_npu.tensor.shadow import Mark
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import pinning
from sim_npu.torch_backend.tensors import memory, transfers
from sim_npu.torch_backend.triton.compiler.shared import Entry

_BY_ADDRESS = "a tensor that it reaches by address"


class Region:
    """A tensor's whole storage. It keeps the bytes alive, but not the caller's claim on them."""

    def __init__(self, name: str, start: int, nbytes: int, owner: Any, *, tiled: bool) -> None:
        self.start, self.nbytes = start, nbytes
        self.names = [name]
        """Of all the arguments that lie in it."""
        self.limit = start + (nbytes and block_size(nbytes))
        """Where the allocator's padding ends."""
        self.tiled = tiled
        self.buffer = owner if isinstance(owner, BorrowedBuffer) else None
        self.storage = None if self.buffer else owner
        """It has this instead if it is on the host, or empty."""
        self.users: list[torch.Tensor | None] = []
        """The caller's own objects for host memory."""

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "Region":
        storage = tensor.untyped_storage()
        held = None if tensor.is_cpu else memory.allocation(tensor)
        owner = held.buffer if held else storage
        return cls(name, storage.data_ptr(), storage.nbytes(), owner, tiled=_is_tiled(held))

    @classmethod
    def at(cls, start: int, owner: Any) -> "Region":
        if isinstance(owner, BorrowedBuffer):
            held = owner.holder and owner.holder()
            return cls(_BY_ADDRESS, start, owner.nbytes, owner, tiled=_is_tiled(held))
        return cls(_BY_ADDRESS, start, owner.nbytes(), owner, tiled=False)

    def name(self, conjunction: str = "or") -> str:
        *others, last = dict.fromkeys(self.names)
        return f"{', '.join(others)} {conjunction} {last}" if others else last

    def entry(self) -> Entry:
        """It holds for as long as the shadow is left alone."""
        entry = Entry(self.start, self.start + self.nbytes, self.limit)
        if self.buffer and self.buffer.shadow.may_hold & Mark.POISON:
            span, marks, rows, grain, detail = self.buffer.shadow.tables()
            entry.span, entry.marks, entry.grain = span, marks.ctypes.data, grain
            if rows is not None and detail is not None:
                entry.rows, entry.detail = rows.ctypes.data, detail.ctypes.data
        return entry


def _is_tiled(held: object) -> bool:
    return isinstance(held, memory.Allocation) and held.format is Format.FRACTAL_NZ


class AddressSpace:
    """Where an address that one run has made from an integer may point: into any live tensor."""

    def __init__(self, moment: int) -> None:
        """That of its task, which tells apart the tensors that share a graph's pool."""
        known = backend.state(_Indexes).by_device[backend.current()]
        self._index, self._moment = known if _shortcuts.remembered else _Index(), moment
        self._searches = _searches()

    def find(self, address: int) -> Region | None:
        pooled = backend.device().memory.pooled_at(address, self._moment)
        if isinstance(pooled, BorrowedBuffer):
            return Region.at(pooled.memory.ctypes.data, pooled)
        while (region := self._index.find(address)) is None:
            if (owners := next(self._searches, None)) is None:
                return None
            self._index.add(owners)
        return region


def _searches() -> Iterator[dict[int, Any]]:
    """Ever slower ways to find tensors, by their addresses."""
    buffers = backend.device().memory.buffers()
    yield {x.memory.ctypes.data: x for x in buffers if isinstance(x, BorrowedBuffer)}
    yield {x.data_ptr(): x for x in transfers.storages()}
    for search in (False, True):
        yield {x.data_ptr(): x for x in pinning.storages(search=search)}


class _Index:
    """What searches have found, for as long as it is alive."""

    def __init__(self) -> None:
        self._owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._starts: list[int] = []

    def add(self, owners: dict[int, Any]) -> None:
        self._owners.update(owners)
        self._starts = sorted(self._owners)

    def find(self, address: int) -> Region | None:
        before = bisect.bisect_right(self._starts, address)
        if not before or (owner := self._owners.get(start := self._starts[before - 1])) is None:
            return None
        if isinstance(owner, torch.UntypedStorage) and owner.data_ptr() != start:  # It was resized.
            return None
        region = Region.at(start, owner)
        return region if address < start + region.nbytes else None


class _Indexes(backend.State):
    def __init__(self) -> None:
        self.by_device: dict[int, _Index] = collections.defaultdict(_Index)
