"""Poisons the cache rows that a `PageAllocator` takes back, so that attending to them is reported.

An allocator is never told of its pools. They are the caches of its size in which every write lands
in pages that it holds. Where that fits several allocators, a page is spared while any holds it.
"""

import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from sim_npu.ops.define.protocol import Rows
from sim_npu.runtime import launch
from sim_npu.tensor import Buffer
from sim_npu.tensor.shadow import Mark


@dataclass(eq=False)
class _Claim:
    pages: int
    page_size: int
    held: Collection[int]
    pools: WeakKeyDictionary[Buffer, int] = field(default_factory=WeakKeyDictionary)
    """With how many of a token's bytes lie together: all of them in ND, and a strip in NZ."""
    seeking: bool = True
    """Whether it may have further pools. One that a newer allocator has followed has not."""

    def strips(self, pool: Buffer, run: int) -> int:
        return pool.nbytes // (self.pages * self.page_size * run)

    def explains(self, pool: Buffer, shape: tuple[int, ...], at: np.ndarray, run: int) -> bool:
        fits = shape[0] == self.pages and self.page_size in shape[1:3]
        if not (fits and (strips := self.strips(pool, run))):
            return False
        return all(page in self.held for page in np.unique(at // (strips * self.page_size)))


_claims: WeakKeyDictionary[Any, _Claim] = WeakKeyDictionary()
_lock = threading.RLock()


def handing_out(allocator: Any, held: Collection[int]) -> None:
    """The allocator gives out slots. `held` is its live collection of the pages in use."""
    with _lock:
        if allocator not in _claims:
            for claim in _claims.values():
                claim.seeking &= not claim.pools
            _claims[allocator] = _Claim(allocator.pages, allocator.page_size, held)
            launch.cache_watchers.add(_written)
        _claims[allocator].seeking = True


def _written(pool: Buffer, shape: tuple[int, ...], write: Rows) -> None:
    if not len(write.at):
        return
    with _lock:
        run, claims = write.data.nbytes // len(write.at), list(_claims.values())
        fitting = [each for each in claims if each.explains(pool, shape, write.at, run)]
        owners = [each for each in fitting if pool in each.pools]
        owners = owners or [each for each in fitting if each.seeking]
        for claim in claims:
            if claim in owners:
                claim.pools[pool] = run
            else:
                claim.pools.pop(pool, None)


def taken_back(allocator: Any, slots: np.ndarray) -> None:
    """A pool that queued work has yet to use is left alone, since that work came first."""
    with _lock:
        if (claim := _claims.get(allocator)) is None or not len(slots):
            return
        pools = list(claim.pools.items())
    page, row = np.divmod(slots.astype(np.int64), claim.page_size)
    for pool, run in pools:
        memory: Any = pool.root.owner
        if memory is None or memory.is_awaited(pool):  # Outside our lock, which launches take.
            continue
        with _lock:
            rivals = (c for c in _claims.values() if c is not claim and pool in c.pools)
            stale = ~np.isin(page, [held for rival in rivals for held in rival.held])
            strips = np.arange(claim.strips(pool, run))
            at = (page[stale, None] * len(strips) + strips) * claim.page_size + row[stale, None]
            pool.shadow.write(run, at.ravel(), Mark.POISON | Mark.STALE)
