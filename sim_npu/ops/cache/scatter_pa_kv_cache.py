"""ScatterPaKvCache: ACL's way into a pair of paged caches."""

import functools
import math
from collections.abc import Collection, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from sim_npu.errors import Hazard
from sim_npu.gate import Call, Rule, Stage, aclnn, ranks, shaped
from sim_npu.ops.cache.pa_kv_cache import DATA, INDICES, PagedCaches
from sim_npu.ops.cache.paged_cache_load.gather import SIDES
from sim_npu.ops.cache.reshape_and_cache import ReshapeAndCache
from sim_npu.ops.cache.rules import CACHES
from sim_npu.ops.cache.slots import REPEATED_SLOT, SLOT_RANGE, Cache, check_slots
from sim_npu.ops.define import Choice, Int, Require, Rules, param, register
from sim_npu.ops.define.poison import POISONED_INDEX, taint
from sim_npu.ops.define.protocol import Arrays, Writes
from sim_npu.ops.define.slots import T, Tensors
from sim_npu.ops.define.unmodelled import only
from sim_npu.reference import cache as oracle


class ScatterMode(Choice):
    NONE = 0
    NHSD = 1


@register
class ScatterPaKvCache(PagedCaches):
    """Copies tokens into two paged caches, in place and bit for bit.

    This is ACL's counterpart of ReshapeAndCache, behind `npu_scatter_pa_kv_cache`. Token `t` goes
    to slot `slotMapping[t]`, which is `block * block size + row`; a slot of -1 is skipped. Keys of
    rank 4 and head compression are not modelled.

    An NZ cache may keep its heads apart, as `[blocks, heads, strips, block size, strip]`, which is
    the same bytes.
    """

    scatter_mode: int | str = param(
        ScatterMode.NONE,
        Int(choices=ScatterMode),
        "nhsd, in vLLM-Ascend's version, is for caches [blocks, heads, block size, width].",
    )

    prefix = "scatter-cache"
    spaced = CACHES
    modes = {"nd": {}, "nz": {"cache_mode": "pa_nz"}, "nhsd": {"scatter_mode": "nhsd"}}
    checks, sizes = (SLOT_RANGE, REPEATED_SLOT, POISONED_INDEX), ReshapeAndCache.sizes

    @property
    def _heads_first(self) -> bool:
        return self.scatter_mode == ScatterMode.NHSD

    def _axes(self, side: str) -> str:
        if self.nz:
            return f"{super()._axes(side)} | blocks * * block_size {side}_strip"
        nhsd = f"blocks kv_heads block_size {side}_width"
        return nhsd if self._heads_first else super()._axes(side)

    @property
    def inputs(self) -> Tensors:
        fix = "Give a value and a slot for every key; a slot of -1 skips it."
        token = functools.partial(T, shape_rule="tokens", fix=fix)
        return {
            "key": token("tokens heads *", DATA),
            "keyCache": self._cache("key", "key"),
            "slotMapping": token("tokens", INDICES, dtype_rule="index-dtype"),
            "value": token("tokens heads *", DATA),
            "valueCache": self._cache("value", "value"),
        }

    @property
    def outputs(self) -> Tensors:
        return {f"{cache}Out": T(self.inputs[cache].axes, in_place=cache) for cache in CACHES}

    @property
    def rules(self) -> Rules:
        wanted: dict[str, Any] = dict.fromkeys(SIDES, (3, 4))
        wanted |= dict.fromkeys(CACHES, (4, 5) if self.nz else 4)
        alike = Require("nd-dtype", "valueCache.dtype == keyCache.dtype", "Cast one of them.")
        return [
            Require("scatter-mode", "scatter_mode in (0, 1)", 'Use "none" or "nhsd".'),
            only(
                "scatter-cache.modelled-nhsd",
                "for NHSD caches in the mode norm",
                lambda _: self.nz and self._heads_first and "pa_nz",
                Stage.CREATE,
            ),
            "dtype",
            *([] if self.nz else [alike]),
            "index-dtype",
            ranks("scatter-cache.ranks", "Keep the heads axis.", status=aclnn.INVALID, **wanted),
            only(
                "scatter-cache.key-rank",
                "for keys [tokens, heads, width]",
                lambda call: call["key"].rank == 4 and "rank 4",
            ),
            "tokens",
            *self._cache_rules(),
            *map(self._row_rule, SIDES),
        ]

    def _row_rule(self, side: str) -> Rule:
        def expected(call: Call) -> list[int | None]:
            _, heads, width = call[side].shape
            if not self.nz:
                return (
                    [None, heads, None, width] if self._heads_first else [None, None, heads, width]
                )
            *outer, _, strip = call[f"{side}Cache"].shape
            apart = outer[1:-1]
            strips, spare = divmod(heads * width, strip * math.prod(apart))
            return [None, *apart, 0 if spare else strips, None, None]

        text = f"room for exactly the heads and width of {side}"
        fix = "Allocate it so, in the layout that the cache mode names."
        cache = f"{side}Cache"
        return shaped("scatter-cache.rows", cache, text, expected, fix, status=aclnn.INVALID)

    def unread(self, call: Call, plan: Any) -> Collection[str]:
        return CACHES

    def sanitize(self, call: Call, plan: Any) -> Iterable[Hazard]:
        capacity = plan["blocks"] * plan["block_size"]
        return check_slots(call, "slotMapping", call.array("slotMapping"), capacity)

    def compute(self, call: Call, plan: Any, spoiled: Collection[int]) -> Writes:
        """With the heads first, each head of a block counts as a block, and has its own slots."""
        slots, blocks, size = call.array("slotMapping"), plan["blocks"], plan["block_size"]
        if self._heads_first:
            block, row = np.divmod(slots.astype(np.int64).clip(-1, blocks * size)[:, None], size)
            slots = ((block * plan["heads"] + np.arange(plan["heads"])) * size + row).ravel()
            blocks *= plan["heads"]
        writes = {}
        for side in SIDES:
            rows = call.data(side).reshape(len(slots), -1)
            cache = Cache(f"{side}CacheOut", blocks, size, rows.shape[1], rows.dtype, self.nz)
            writes[cache.slot] = cache.write(slots, rows, taint(call, side, rows=len(slots)))
        return writes

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        layout = "k_cache_v_cache_nz" if self.nz else "k_cache_v_cache"
        drawn = dict(ReshapeAndCache(kv_cache_cfg=layout).draw(rng, dtype, size))
        if self._heads_first:
            drawn |= {cache: drawn[cache].swapaxes(1, 2).copy() for cache in CACHES}
        return {slot: drawn[slot.replace("slotMapping", "slots")] for slot in self.inputs}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        scatter = functools.partial(
            oracle.scatter_pa_kv_cache, nz=self.nz, heads_first=self._heads_first
        )
        slots = inputs["slotMapping"]
        return [scatter(inputs[s], inputs[f"{s}Cache"], slots).astype(np.float64) for s in SIDES]
