"""From a bare address, as kernels and libraries take them, to the memory that lies there."""

import bisect
import collections
import weakref
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch

from sim_npu import _shortcuts
from sim_npu.tensor.borrowed import BorrowedBuffer
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import pinning
from sim_npu.torch_backend.tensors import transfers

Owner: TypeAlias = BorrowedBuffer | torch.UntypedStorage
"""An allocation of the device's, or pinned memory of the host's."""


class Place(NamedTuple):
    start: int
    nbytes: int
    owner: Owner


class AddressSpace:
    """What a device can reach: its live tensors, and `pinned` memory. It serves one task."""

    def __init__(self, moment: int = 0, device: int | None = None, *, pinned: bool = True) -> None:
        """The task's `moment` tells apart the tensors that share a graph's pool."""
        self._memory, self._moment = backend.device(device).memory, moment
        known = backend.state(_Indexes).by_device[self._memory.index, pinned]
        self._index = known if _shortcuts.remembered else _Index()
        self._searches = self._search(pinned)

    def find(self, address: int) -> Place | None:
        if (place := self._place(address)) and (shared := getattr(place.owner, "shared", None)):
            shared.fetch(place.owner)
        return place

    def _place(self, address: int) -> Place | None:
        if isinstance(pooled := self._memory.pooled_at(address, self._moment), BorrowedBuffer):
            return Place(pooled.memory.ctypes.data, pooled.nbytes, pooled)
        while (place := self._index.find(address)) is None:
            if (owners := next(self._searches, None)) is None:
                return None
            self._index.add(owners)
        return place

    def _search(self, pinned: bool) -> Iterator[dict[int, Owner]]:
        """Ever slower ways to find tensors, by their addresses."""
        buffers = self._memory.buffers()
        yield {x.memory.ctypes.data: x for x in buffers if isinstance(x, BorrowedBuffer)}
        if pinned:
            yield {x.data_ptr(): x for x in transfers.storages()}
            for search in (False, True):
                yield {x.data_ptr(): x for x in pinning.storages(search=search)}


class AllDevices:
    """The live tensors of every device of the process, with the current one's searched first."""

    def __init__(self) -> None:
        here = backend.current()
        self.order = sorted({here, *backend.active.devices}, key=lambda index: index != here)
        self._spaces = [AddressSpace(device=index, pinned=False) for index in self.order]

    def find(self, address: int) -> Place | None:
        return next(filter(None, (space.find(address) for space in self._spaces)), None)


class _Index:
    """What searches have found, for as long as it is alive."""

    def __init__(self) -> None:
        self._owners: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()
        self._starts: list[int] = []

    def add(self, owners: dict[int, Owner]) -> None:
        self._owners.update(owners)
        self._starts = sorted(self._owners)

    def find(self, address: int) -> Place | None:
        before = bisect.bisect_right(self._starts, address)
        if not before or (owner := self._owners.get(start := self._starts[before - 1])) is None:
            return None
        if isinstance(owner, BorrowedBuffer):
            nbytes = owner.nbytes
        else:
            nbytes = owner.nbytes() if owner.data_ptr() == start else 0  # Or it was resized.
        return Place(start, nbytes, owner) if address < start + nbytes else None


class _Indexes(backend.State):
    def __init__(self) -> None:
        self.by_device: dict[tuple[int, bool], _Index] = collections.defaultdict(_Index)
