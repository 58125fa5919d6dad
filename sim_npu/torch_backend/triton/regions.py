"""The memory that a kernel can reach, and which bytes of it one run read and wrote."""

import bisect
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from sim_npu.tensor.borrowed import BorrowedBuffer
from sim_npu.tensor.footprint import Footprint, Spans, joined, merged
from sim_npu.tensor.shadow import Shadow
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import pinning
from sim_npu.torch_backend.tensors import memory

_BY_ADDRESS = "a tensor that it reaches by address"
_MERGE_ABOVE = 4096
"""Accesses noted before they are merged, which bounds the memory that a long kernel takes."""


class Region:
    """A tensor's whole storage. It keeps the bytes alive, but not the caller's claim on them."""

    def __init__(self, name: str, start: int, nbytes: int, owner: Any) -> None:
        self.name, self.start, self.stop, self._owner = name, start, start + nbytes, owner
        self.buffer = owner if isinstance(owner, BorrowedBuffer) else None
        """`None` for host memory."""

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "Region":
        storage = tensor.untyped_storage()
        owner = memory.allocation(tensor).buffer if memory.on_npu(tensor) else storage
        return cls(name, storage.data_ptr(), storage.nbytes(), owner)

    @property
    def shadow(self) -> Shadow:
        return self._owner.shadow

    def contains(self, addresses: np.ndarray) -> np.ndarray:
        return (addresses >= self.start) & (addresses < self.stop)

    @property
    def pageable(self) -> bool:
        return isinstance(self._owner, torch.UntypedStorage) and not pinning.is_pinned(self._owner)


class AddressSpace:
    """Where an address that a kernel made from an integer may point: any tensor that is alive."""

    def __init__(self, arguments: Iterable[Region]) -> None:
        regions = [
            Region(_BY_ADDRESS, buffer.memory.ctypes.data, buffer.nbytes, buffer)
            for buffer in backend.device().memory.buffers()
            if isinstance(buffer, BorrowedBuffer)
        ]
        self._regions = {each.start: each for each in (*regions, *arguments)}
        self._add_pinned(search=False)

    def _add_pinned(self, *, search: bool) -> None:
        self._searched = search
        for each in pinning.storages(search=search):
            region = Region(_BY_ADDRESS, each.data_ptr(), each.nbytes(), each)
            self._regions.setdefault(region.start, region)
        self._starts = sorted(self._regions)

    def find(self, address: int) -> Region | None:
        index = bisect.bisect_right(self._starts, address) - 1
        region = self._regions[self._starts[index]] if index >= 0 else None
        if region and address < region.stop:
            return region
        if self._searched:
            return None
        self._add_pinned(search=True)
        return self.find(address)


class Touched:
    """A set of addresses, as runs of neighbouring bytes."""

    def __init__(self) -> None:
        self._parts: list[Spans] = []

    def add(self, addresses: np.ndarray, size: int) -> None:
        starts, stops = addresses, addresses + size
        if len(addresses) > 1:
            starts, stops = joined(starts, stops, starts[1:] != stops[:-1])
        self._parts.append((starts, stops))
        if len(self._parts) > _MERGE_ABOVE:
            self._parts = [merged(*self._parts)]

    def within(self, region: Region) -> Footprint:
        starts, stops = (edges.astype(np.int64) - region.start for edges in merged(*self._parts))
        return Footprint(lambda: (starts, stops - starts), len(starts))
