"""Which of the program's CPU tensors hold an address, and which memory it has registered."""

import contextlib
import gc
import itertools
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from sim_npu.torch_backend import backend
from sim_npu.torch_backend.internals import pinning, private
from sim_npu.torch_backend.tensors import awaited
from sim_npu.torch_backend.tensors.raw.marks import HostMarks

_TENSORS = {*map(id, (torch.Tensor, torch.nn.Parameter, awaited.Awaited))}
Found = list[tuple[torch.UntypedStorage, torch.Tensor]]


class Holder:
    """A storage on the host. This keeps neither it nor its tensors alive."""

    def __init__(self, storage: torch.UntypedStorage, gone: list[tuple[int, int]]) -> None:
        """When the storage dies, its start and its end are added to what is `gone`."""
        self.start, self.stop = span = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        self._storage = weakref.ref(storage, lambda _: gone.append(span))
        self.owns, self.is_pinned = pinning.owns_memory(storage), pinning.is_pinned(storage)
        self.tensors = weakref.WeakValueDictionary[int, torch.Tensor]()

    def storage(self) -> torch.UntypedStorage | None:
        """Unless it is gone, or has moved."""
        storage = self._storage()
        if storage is None or storage.data_ptr() != self.start:
            return None
        return storage if self.start + storage.nbytes() == self.stop else None

    def take(self, found: Found) -> None:
        own = self._storage()
        self.tensors.update({id(tensor): tensor for storage, tensor in found if storage is own})


def _only_tensors(lists: Iterable[list[Any]]) -> list[torch.Tensor]:
    """It takes the objects, sifts them and lets them go within one call that runs no Python.

    Otherwise another thread could run meanwhile, and fail on finding that a tuple that it is still
    building has another owner.
    """
    objects: list[Any] = []
    take: Iterable[Any] = filter(None, map(objects.extend, lists))
    sift = itertools.compress(objects, map(_TENSORS.__contains__, map(id, map(type, objects))))
    return list(itertools.chain(take, sift, filter(None, map(list.clear, [objects]))))


def _tensors(lists: Iterable[list[Any]]) -> Found:
    """Those that the device's memory is made of are left out."""
    found = []
    with private.no_subclass_functions(), private.no_function_modes():
        for each in _only_tensors(lists):
            with contextlib.suppress(RuntimeError):  # It has no storage.
                if each.is_cpu and "is_taken" not in vars(storage := each.untyped_storage()):
                    found += [(storage, each)] * bool(storage.data_ptr())
    return found


def _young() -> Found:
    return _tensors(map(gc.get_objects, (0, 1)))


def _spans(found: Found) -> np.ndarray:
    spans = [(x.data_ptr(), x.data_ptr() + x.nbytes()) for x, _ in found]
    return np.array(spans, np.int64).reshape(-1, 2)


def _among(spans: np.ndarray, addresses: np.ndarray) -> bool:
    ends = addresses.searchsorted(spans[:, 1], "right")
    return bool((addresses.searchsorted(spans[:, 0]) < ends).any())


def _promotions() -> int:
    """It changes whenever the collector makes young objects old."""
    return sum(each["collections"] for each in gc.get_stats()[1:])


class Holders(backend.State):
    """Finding a tensor means visiting objects, which is slow. So what was found is kept."""

    def __init__(self) -> None:
        self._known: list[Holder] = []
        self._places = _spans([])
        """Where each of those lies."""
        self._gone: list[tuple[int, int]] = []
        self.registered: dict[int, int] = {}
        """The end of each registration, by its start."""
        self._old = self._hidden = _spans([])
        """Where storages lay at the last search of all objects, and of frozen ones too."""
        self._searched = -1
        self._frozen = 0
        """How many objects were frozen, and so hidden, when those were last searched."""

    def sweep(self) -> None:
        """Forgets the storages that are gone."""
        while self._gone:
            self._meeting(*self._gone.pop())

    def _meeting(self, start: int, stop: int) -> list[Holder]:
        """It forgets those that are gone or have moved, and the marks of what they have freed."""
        found, (starts, stops) = [], self._places.T
        for at in np.flatnonzero((starts < stop) & (start < stops))[::-1]:
            if (holder := self._known[at]).storage() is not None:
                found.append(holder)
                continue
            if holder.owns:
                backend.state(HostMarks).forget(*self._places[at, :, None])
            del self._known[at]
            self._places = np.delete(self._places, at, axis=0)
        return found[::-1]

    def known(self, address: int) -> Holder | None:
        there = self._meeting(address, address + 1)
        return max(there, key=lambda each: (each.owns, each.stop - each.start), default=None)

    def add(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        there = self._meeting(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        if (holder := next((each for each in there if each.storage() is storage), None)) is None:
            self._known.append(holder := Holder(storage, self._gone))
            self._places = np.vstack((self._places, (holder.start, holder.stop)))
        holder.take([(storage, x) for x in (tensor, private.base_of(tensor)) if x is not None])

    def glance(self, addresses: np.ndarray) -> np.ndarray:
        """A quick `search` for new tensors. Returns the addresses that it has not found."""
        return self._choose(addresses, _young(), only_owners=True)

    def search(self, addresses: np.ndarray) -> None:
        """Makes the holders of these addresses `known`, if they have any. They are in order."""
        left = self.glance(addresses)
        was_there = _among(self._old, left) or _among(self._hidden, left)
        if len(left) and not was_there and self._searched == _promotions():
            self._choose(left, _young())
        elif len(left):
            self._searched, found = _promotions(), _tensors(map(gc.get_objects, [None]))
            left, self._old = self._choose(left, found), _spans(found)
            if len(left) and (gc.get_freeze_count() > self._frozen or _among(self._hidden, left)):
                found = _tensors([pinning.every_object()])
                self._searched, self._frozen = _promotions(), gc.get_freeze_count()
                self._hidden = _spans(found)
                self._choose(left, found)

    def _choose(self, addresses: np.ndarray, found: Found, only_owners: bool = False) -> np.ndarray:
        """Returns the addresses that lie in none of these."""
        spans, left = _spans(found), np.ones(len(addresses), bool)
        firsts, ends = addresses.searchsorted(spans.T)
        for at in np.flatnonzero(firsts < addresses.searchsorted(spans[:, 1], "right")):
            storage, tensor = found[at]
            if storage.nbytes() and (not only_owners or pinning.owns_memory(storage)):
                self.add(tensor)
                left[firsts[at] : ends[at]] = False
        return addresses[left]

    def ending_at(self, address: int) -> Holder | None:
        there = self._meeting(address - 1, address)
        return next((each for each in there if each.owns and each.stop == address), None)

    def watch(self, holders: Iterable[Holder]) -> None:
        """Has their tensors, with any new views, report a use of what a pending copy writes."""
        young = _young()
        for each in holders:
            each.take(young)
            awaited.watch(*each.tensors.values())

    def are_registered(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        firsts, ends = np.array([(0, 0), *sorted(self.registered.items())]).T
        return stops <= ends[firsts.searchsorted(starts, "right") - 1]
