"""ReshapeAndCache: scatters tokens into a paged cache."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sim_npu.errors import Hazard
from sim_npu.gate import Call
from sim_npu.ops.cache.reshape_and_cache import compression, samples
from sim_npu.ops.cache.reshape_and_cache.signature import WriteParams
from sim_npu.ops.cache.slots import REPEATED_SLOT, SLOT_RANGE, Cache, check_slots
from sim_npu.ops.define.poison import POISONED_INDEX, taint
from sim_npu.ops.define.protocol import Arrays, Case, Cost, Rows, Tolerance, Writes
from sim_npu.ops.define.registry import register
from sim_npu.reference import cache as oracle
from sim_npu.tensor import DType, TensorDesc


@register
class ReshapeAndCache(WriteParams):
    """Copies tokens into a paged cache, in place and bit for bit.

    Token `t` goes to slot `slots[t]`, which is `block * block size + row`, unless it is negative.

    With compression, head `h` of sequence `b` has its own entry `e = b * heads + h`, and fills
    consecutive slots from `slots[e]`, which must not be negative. `kvhead` keeps the head's last
    `wins[e]` rows. `kvhead_rope` keeps all of them, except that the `wins[e]` rows from
    `offsetIndex[e]` on become one row, their mean; an offset of -1 or of the sequence's length, or
    a window of 0, averages nothing.
    """

    modes = {
        "plain": {},
        "key-only": {"kv_cache_cfg": "k_cache_v_bypass"},
        "nz": {"kv_cache_cfg": "k_cache_v_cache_nz"},
        "window": {"compress_type": "kvhead"},
        "average": {"compress_type": "kvhead_rope"},
    }
    checks = (
        SLOT_RANGE,
        REPEATED_SLOT,
        POISONED_INDEX,
        *compression.CHECKS,
    )

    def unread(self, call: Call, plan: Any) -> Collection[str]:
        return ("keyCache", "valueCache")  # The device goes by the outputs' addresses.

    def sanitize(self, call: Call, plan: Any) -> Iterable[Hazard]:
        capacity = Cache.of(call, "keyCacheOut", nz=self.nz).capacity
        if self.compresses:
            return compression.sanitize(call, capacity)
        slots = call.array("slots")
        return check_slots(call, "slots", slots, capacity, skipped=slots < 0)

    def compute(self, call: Call, plan: Any, spoiled: Collection[int]) -> Writes:
        return {f"{source}CacheOut": self._write(call, source, spoiled) for source in self.sources}

    def _write(self, call: Call, source: str, spoiled: Collection[int]) -> Rows:
        cache = Cache.of(call, f"{source}CacheOut", nz=self.nz)
        if self.compresses:
            return compression.write(call, source, cache, spoiled)
        return cache.write(call.array("slots"), call.array(source), taint(call, source))

    def cost(self, call: Call, plan: Any) -> Cost:
        sources = [call[source] for source in self.sources]
        sums = sum(source.numel for source in sources) if self.averages else 0
        return Cost(sums, 2 * sum(source.nbytes for source in sources))

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `lengths`, `heads`, `key_width`, `value_width`, `block_size` and `blocks`."""
        return samples.sample(self, rng, dtype, **sizes)

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        slots = ("key", "value", "keyCache", "valueCache", "slots", "wins", "seqLen", "offsetIndex")
        given: list[Any] = [inputs.get(slot) for slot in slots]
        return [x.astype(np.float64) for x in oracle.reshape_and_cache(*given, nz=self.nz)]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        if not self.averages:
            return Tolerance(0.0)
        return Tolerance(2**-7 if descs["key"].dtype is DType.BF16 else 2**-8)

    def case_data(self, case: Case) -> Arrays:
        return samples.case_data(self, case)
