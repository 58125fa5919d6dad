"""GatherPaKvCache, and what it shares with ScatterPaKvCache: ACL's pair of paged caches."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from sim_npu.errors import Hazard
from sim_npu.gate import Call, Rule, aclnn, ranks
from sim_npu.ops.cache.paged_cache_load import PagedCacheLoad, gather
from sim_npu.ops.cache.paged_cache_load.gather import SIDES
from sim_npu.ops.cache.rules import CACHES
from sim_npu.ops.define import Bool, Choice, Declared, Int, Require, Rules, param, register
from sim_npu.ops.define.protocol import EXACT, Arrays, Cost, Tolerance, Writes
from sim_npu.ops.define.slots import FLOATS, T, Tensors
from sim_npu.reference import cache as oracle
from sim_npu.tensor import DType, TensorDesc, cache_to_nz, nz_strip

INDICES = (DType.INT32, DType.INT64)
DATA = (*FLOATS, "int8", "uint8", "int16", "int32")


class CacheMode(Choice):
    NORM = 0
    PA_NZ = 1


class PagedCaches(Declared):
    cache_mode: int | str = param(
        CacheMode.NORM,
        Int(choices=CacheMode),
        "The caches' layout, whatever format their descriptors name; norm is ND.",
    )

    format_rule = None

    @property
    def nz(self) -> bool:
        return self.cache_mode == CacheMode.PA_NZ

    def _axes(self, side: str) -> str:
        nd = f"blocks block_size kv_heads {side}_width"
        return f"blocks {side}_strips block_size {side}_strip" if self.nz else nd

    def _cache(self, side: str, dtype: Any) -> T:
        fix = "Allocate the two caches block for block, in the layout that the cache mode names."
        return T(self._axes(side), dtype, shape_rule="caches", fix=fix)

    def _cache_rules(self) -> Iterator[Require | Rule | str]:
        yield Require("cache-mode", "cache_mode in (0, 1)", 'Use "norm" or "pa_nz".')
        if self.nz:
            yield aclnn.each(
                f"{self.prefix}.strip",
                CACHES,
                "an NZ cache [blocks, strips, block size, 16], or [..., 32] for int8",
                lambda _, desc: desc.shape[-1] != nz_strip(desc.dtype) and f"{list(desc.shape)}",
                'For caches [blocks, block size, heads, width], pass cache_mode="Norm".',
            )
        yield "caches"

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        return EXACT

    def cost(self, call: Call, plan: Any) -> Cost:
        return Cost(0, 2 * sum(call[side].nbytes for side in SIDES))


@register
class GatherPaKvCache(PagedCaches):
    """Copies sequences out of two paged caches into `key` and `value`, in place and bit for bit.

    This is ACL's counterpart of PagedCacheLoad, behind `npu_gather_pa_kv_cache`. It also takes
    int64 indices, and offsets or running totals with NZ caches. An offset is rounded down to a
    whole block, and rows that no sequence owns keep their contents.
    """

    is_seq_lens_cumsum: bool = param(
        False, Bool(), "seqLens holds running totals from 0, one more than there are sequences."
    )

    prefix = "gather-cache"
    spaced = CACHES
    modes = {
        "nd": {},
        "nz-totals": {"cache_mode": "pa_nz", "is_seq_lens_cumsum": True},
    }
    checks, sizes = gather.CHECKS, PagedCacheLoad.sizes

    def _reading(self, call: Call) -> gather.Reading:
        return gather.Reading(self.nz, self.is_seq_lens_cumsum, "seqOffset" in call)

    @property
    def inputs(self) -> Tensors:
        index = functools.partial(T, dtype="blockTables", dtype_rule="index-dtype")
        rows = {s: f"{s}_strips*{s}_strip" if self.nz else f"kv_heads {s}_width" for s in SIDES}
        fix = "Plain lengths have one entry a sequence; running totals also have a leading 0."
        whole = "Allocate it for whole tokens of its cache."
        return {
            **{f"{side}Cache": self._cache(side, DATA) for side in SIDES},
            "blockTables": index("batch table_width", dtype=INDICES, shape_rule="lengths", fix=fix),
            "seqLens": index("batch" + "+1" * self.is_seq_lens_cumsum, shape_rule="lengths"),
            **{s: T(f"tokens {rows[s]}", f"{s}Cache", shape_rule="rows", fix=whole) for s in SIDES},
            "seqOffset": index("batch", optional=True, shape_rule="offsets", fix="Give one each."),
        }

    @property
    def outputs(self) -> Tensors:
        return {f"{side}Out": T(self.inputs[side].axes, in_place=side) for side in SIDES}

    @property
    def rules(self) -> Rules:
        wanted: dict[str, Any] = dict.fromkeys(CACHES, 4) | {"blockTables": 2, "seqLens": 1}
        wanted |= dict.fromkeys(SIDES, 2 if self.nz else 3)
        fix = "NZ rows have no heads axis, and ND rows have one."
        rank = ranks("gather-cache.ranks", fix, status=aclnn.INVALID, **wanted)
        return [rank, *self._cache_rules(), "lengths", "offsets", "rows"]

    def unread(self, call: Call, plan: Any) -> Collection[str]:
        return SIDES

    def sanitize(self, call: Call, plan: Any) -> Iterable[Hazard]:
        return gather.check_sequences(self._reading(call), call)

    def compute(self, call: Call, plan: Any, spoiled: Collection[int]) -> Writes:
        return gather.gather(self._reading(call), call, spoiled)

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        options: Any = {"is_seq_lens_cumsum_mode": self.is_seq_lens_cumsum, "has_seq_starts": True}
        drawn = PagedCacheLoad(kv_cache_cfg="nd", **options).draw(rng, dtype, size)
        arrays = dict(zip(self.inputs, drawn.values(), strict=False))
        for side in SIDES if self.nz else ():
            arrays[f"{side}Cache"] = cache_to_nz(arrays[f"{side}Cache"])
            arrays[side] = arrays[side].reshape(len(arrays[side]), -1)
        return arrays

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        outputs = oracle.paged_cache_load(
            *inputs.values(), nz=self.nz, cumulative=self.is_seq_lens_cumsum
        )
        return [output.astype(np.float64) for output in outputs]
