"""PagedCacheLoad: gathers sequences out of a paged cache."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from sim_npu.errors import Hazard
from sim_npu.gate import Call
from sim_npu.ops.cache.paged_cache_load import gather, samples
from sim_npu.ops.cache.paged_cache_load.signature import SIDES, LoadParams
from sim_npu.ops.define.protocol import Arrays, Case, Cost, Writes
from sim_npu.ops.define.registry import register
from sim_npu.reference import cache as oracle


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

    def unread(self, call: Call, plan: Any) -> Collection[str]:
        return SIDES if self.has_seq_starts else (*SIDES, "seqStarts")

    def sanitize(self, call: Call, plan: Any) -> Iterable[Hazard]:
        return gather.sanitize(self, call)

    def compute(self, call: Call, plan: Any, spoiled: Collection[int]) -> Writes:
        return gather.gather(self, call, spoiled)

    def cost(self, call: Call, plan: Any) -> Cost:
        return Cost(0, 2 * sum(call[side].nbytes for side in SIDES))

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `lengths`, `heads`, `key_width`, `value_width`, `block_size`, `blocks` and
        `table_width`."""
        return samples.sample(self, rng, dtype, **sizes)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        given = list(inputs.values())[: 7 if self.has_seq_starts else 6]
        outputs = oracle.paged_cache_load(
            *given, nz=self.nz, cumulative=self.is_seq_lens_cumsum_mode
        )
        return [output.astype(np.float64) for output in outputs]

    def case_data(self, case: Case) -> Arrays:
        return samples.case_data(self, case)
