"""Where the toolkit's cache writers put a token: the cache modes, their rules and checks."""

from collections.abc import Iterator, Sequence

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Rule, aclnn
from sim_npu.ops.cache.slots import REPEATED_SLOT, SLOT_RANGE, Cache, check_slots
from sim_npu.ops.define.params import Choice
from sim_npu.ops.define.poison import POISONED_INDEX, more
from sim_npu.tensor import nz_strip

PAGE_OFFSET = Check(
    "kv-cache.page-offset",
    "warning",
    "In a per-page mode an index is not the first slot of a page, so its row is dropped.",
    "PA_BLK modes take one index a page and fill it from row 0. For one slot a token, use "
    "cache mode PA or PA_NZ.",
)
ROW_RANGE = Check(
    "kv-cache.row-range",
    "error",
    "Without pages, an index lies outside its request's cache.",
    "In cache mode Norm an index is a row within the request; -1 skips the token.",
)
CHECKS = (POISONED_INDEX, SLOT_RANGE, REPEATED_SLOT)


class CacheMode(Choice):
    NORM = 0
    PA = 1
    PA_BNSD = 2
    PA_NZ = 3
    PA_BLK_BNSD = 4
    PA_BLK_NZ = 5

    @property
    def paged(self) -> bool:
        return self is not CacheMode.NORM

    @property
    def per_page(self) -> bool:
        return self in (CacheMode.PA_BLK_BNSD, CacheMode.PA_BLK_NZ)

    @property
    def nz(self) -> bool:
        return self in (CacheMode.PA_NZ, CacheMode.PA_BLK_NZ)

    def cache(self, call: Call, name: str) -> Cache:
        """NZ or not, a paged cache is described as `[pages, page size, 1, width]`."""
        shape = call[name].shape
        size = shape[1 if self.paged else 2]
        return Cache(name, shape[0], size, shape[3], call[name].dtype.numpy, self.nz)

    def entries(self, batch: int, tokens: int, page_size: int) -> np.ndarray:
        """For each token, which element of the index decides where it goes."""
        columns = np.arange(tokens) // (page_size if self.per_page else 1)
        return (np.arange(batch)[:, None] * (columns[-1] + 1) + columns).ravel()

    def slots(self, index: np.ndarray, batch: int, tokens: int, size: int) -> np.ndarray:
        """Each token's slot, or -1. `size` is a page's rows or, without pages, a request's."""
        values = index.ravel()[self.entries(batch, tokens, size)]
        request, token = np.divmod(np.arange(batch * tokens), tokens)
        if not self.paged:
            return np.where((values >= 0) & (values < size), request * size + values, -1)
        if self.per_page:
            return np.where(values >= 0, values // size * size + token % size, values)
        return values

    def check(self, call: Call, cache: Cache, batch: int, tokens: int) -> Iterator[Hazard]:
        index, size = call.array("index").ravel(), cache.block_size
        slots = self.slots(index, batch, tokens, size)
        entries = self.entries(batch, tokens, size)
        hazards = list(check_slots(call, "index", slots, cache.capacity, positions=entries))

        def first(wrong: np.ndarray) -> str:
            return f"{call.label('index')}: position {wrong[0]} is {index[wrong[0]]}"

        if not self.paged and (stray := np.flatnonzero((index < -1) | (index >= size))).size:
            problem = f"{first(stray)}, but a request has rows 0 to {size - 1}"
            hazards.append(ROW_RANGE.found(call, problem + more(stray.size, "token"), ()))
        if self.per_page and (offset := np.flatnonzero((index > 0) & (index % size > 0))).size:
            page, row = divmod(index[offset[0]], size)
            problem = f"{first(offset)}, row {row} of page {page}, but {self.name} writes row 0"
            # The dropped rows account for any tokens that collide.
            hazards = [each for each in hazards if each.finding.rule != REPEATED_SLOT.name]
            hazards.append(PAGE_OFFSET.found(call, problem + more(offset.size, "position")))
        return iter(hazards)


def page_size_rule(name: str, caches: Sequence[str]) -> Rule:
    return aclnn.each(
        name,
        caches,
        "a page size that is a multiple of 16, or of 32 for int8",
        lambda _, desc: desc.shape[1] % nz_strip(desc.dtype.numpy) > 0 and f"{desc.shape[1]}",
        "Use pages of 128 tokens, for example.",
        status=aclnn.TILING,
    )
