"""PagedCacheLoad: gathers sequences out of a paged cache."""

from collections.abc import Collection, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from sim_npu.errors import Hazard
from sim_npu.gate import Call
from sim_npu.ops.cache.paged_cache_load import gather
from sim_npu.ops.cache.paged_cache_load.signature import SIDES, LoadParams
from sim_npu.ops.define.protocol import Arrays, Case, Cost, Writes
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.samples import lengths_array, normal, paged_cache
from sim_npu.reference import cache as oracle
from sim_npu.tensor import cache_to_nz


@register
class PagedCacheLoad(LoadParams):
    """Copies sequences out of two paged caches into `key` and `value`, in place and bit for bit.

    The sequences are packed back to back, and rows that none of them owns keep their contents.
    A start is rounded down to a whole block. Loading a slot that was never written is no error:
    its row counts as uninitialised, and is reported if something attends to it.
    """

    modes = {
        "nd": {"kv_cache_cfg": "nd"},
        "nd-totals": {"kv_cache_cfg": "nd", "is_seq_lens_cumsum_mode": True},
        "nd-starts": {"kv_cache_cfg": "nd", "has_seq_starts": True},
        "nz": {"kv_cache_cfg": "nz"},
    }
    checks = gather.CHECKS
    sizes = {"lengths": (130, 20), "heads": 1, "key_width": 512, "value_width": 64}
    sizes |= {"block_size": 128, "blocks": None, "table_width": None}

    def unread(self, call: Call, plan: Any) -> Collection[str]:
        return SIDES if self.has_seq_starts else (*SIDES, "seqStarts")

    def sanitize(self, call: Call, plan: Any) -> Iterable[Hazard]:
        return gather.sanitize(self, call)

    def compute(self, call: Call, plan: Any, spoiled: Collection[int]) -> Writes:
        return gather.gather(self, call, spoiled)

    def cost(self, call: Call, plan: Any) -> Cost:
        return Cost(0, 2 * sum(call[side].nbytes for side in SIDES))

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        lengths, heads, page = lengths_array(size.lengths, "lengths"), size.heads, size.block_size
        tokens, widths = int(lengths.sum()), (size.key_width, size.value_width)
        if min(tokens, heads, page, *widths) < 1:
            raise ValueError("Every size, and the sum of the lengths, must be at least 1.")
        starts = (np.arange(1, len(lengths) + 1) % 3 * page * self.has_seq_starts).astype(np.int32)
        parts = [(heads * width, dtype) for width in widths]
        pool = {name: vars(size)[name] for name in ("block_size", "blocks", "table_width")}
        table, caches = paged_cache(rng, starts + lengths, parts, **pool)
        arrays = {"blockTables": table, "contextLens": self._counts(lengths), "seqStarts": starts}
        for side, width, cache in zip(SIDES, widths, caches, strict=True):
            cache = cache.reshape(-1, page, heads, width)
            arrays[f"{side}Cache"] = cache_to_nz(cache) if self.nz else cache
            row = (heads * width,) if self.nz else (heads, width)
            arrays[side] = normal(rng, (tokens, *row), dtype)
        return {name: arrays[name] for name in self.inputs}

    def _counts(self, lengths: np.ndarray) -> np.ndarray:
        totals = self.is_seq_lens_cumsum_mode
        return np.array([0, *np.cumsum(lengths)] if totals else lengths, np.int32)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        given = list(inputs.values())[: 7 if self.has_seq_starts else 6]
        outputs = oracle.paged_cache_load(
            *given, nz=self.nz, cumulative=self.is_seq_lens_cumsum_mode
        )
        return [output.astype(np.float64) for output in outputs]

    def case_data(self, case: Case) -> Arrays:
        """Block ids, lengths and starts that stay inside the cache, the table and the outputs."""
        rng, cache = case.rng, case.descs["keyCache"].shape
        (batch, width), size = case.descs["blockTables"].shape, cache[2 if self.nz else 1]
        lengths = rng.multinomial(case.descs["key"].shape[0], np.full(batch, 1 / batch))
        if case.kind("contextLens") != "customize":
            given = case.draw("contextLens").astype(np.int64)
            lengths = np.diff(given) if self.is_seq_lens_cumsum_mode else given
        room = np.full(batch, width)
        if self.has_seq_starts and case.kind("seqStarts") != "customize":
            room = (width - case.draw("seqStarts") // size).clip(0, width)
        lengths = lengths.clip(0, room * size)
        table = rng.integers(0, cache[0], (batch, width), np.int32)
        indices = {"blockTables": table, "contextLens": self._counts(lengths)}
        if self.has_seq_starts:
            spare = width + -lengths // size
            indices["seqStarts"] = (rng.integers(0, spare + 1) * size).astype(np.int32)
        return {slot: data for slot, data in indices.items() if case.kind(slot) == "customize"}
