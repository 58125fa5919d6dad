"""GatherPaKvCache and ScatterPaKvCache: ACL's way out of and into a pair of paged caches."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sim_npu.gate import Call, Rule, Signature, Slot, aclnn, ranks, shaped, shapes
from sim_npu.ops.cache.paged_cache_load import gather
from sim_npu.ops.cache.paged_cache_load import samples as load_samples
from sim_npu.ops.cache.paged_cache_load.signature import SIDES, LoadParams
from sim_npu.ops.cache.reshape_and_cache import samples as write_samples
from sim_npu.ops.cache.reshape_and_cache.signature import WriteParams
from sim_npu.ops.cache.slots import REPEATED_SLOT, SLOT_RANGE, Cache, check_slots
from sim_npu.ops.define.params import Bool, Choice, Int, param
from sim_npu.ops.define.poison import POISONED_INDEX, taint
from sim_npu.ops.define.protocol import Arrays, Check, Cost, Hazard, Operator, Write
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.unmodelled import only
from sim_npu.reference import cache as oracle
from sim_npu.tensor import DType, TensorDesc, cache_to_nz, nz_strip

__all__ = ["GatherPaKvCache", "ScatterPaKvCache"]

_CACHES = ("keyCache", "valueCache")
_INDICES = (DType.INT32, DType.INT64)
_DATA = (DType.FLOAT16, DType.BF16, DType.FLOAT, DType.INT8, DType.UINT8, DType.INT16, DType.INT32)
_DATA_TEXT = "one dtype, a float or an integer of at most 32 bits, for "


class CacheMode(Choice):
    NORM = 0
    PA_NZ = 1


@dataclass(frozen=True, kw_only=True)
class _PagedCaches(Operator):
    cache_mode: int | str = param(
        CacheMode.NORM,
        Int(choices=CacheMode),
        "The caches' layout, whatever format their descriptors name; norm is ND.",
    )

    prefix: ClassVar[str]

    @property
    def nz(self) -> bool:
        return self.cache_mode == CacheMode.PA_NZ

    def creation_rules(self) -> Iterator[Rule]:
        known, fix = isinstance(self.cache_mode, CacheMode), 'Use "norm" or "pa_nz".'
        yield aclnn.attribute(
            f"{self.prefix}.cache-mode", "cacheMode 0 or 1", known, int(self.cache_mode), fix
        )

    def _cache(self, side: str, suffix: str = "", in_place: str | None = None) -> Slot:
        nz = f"[blocks, heads * {side} width / strip, block size, strip]"
        shape = nz if self.nz else f"[blocks, block size, heads, {side} width]"
        return Slot(f"{side}Cache{suffix}", shape, None, in_place=in_place)

    def _dtype_rules(self) -> Iterator[Rule]:
        for side in SIDES:
            text = f"{_DATA_TEXT}{side} and its cache"
            yield aclnn.one_dtype(f"{self.prefix}.dtype", [f"{side}Cache", side], text, _DATA)

    def _cache_rules(self) -> Iterator[Rule]:
        fix = "Allocate the two caches block for block, in the layout that the cache mode names."
        layout = "P * S *" if self.nz else "P S N *"
        if self.nz:
            yield aclnn.each(
                f"{self.prefix}.strip",
                _CACHES,
                "an NZ cache [blocks, strips, block size, 16], or [..., 32] for int8",
                lambda _, desc: desc.shape[3] != nz_strip(desc.dtype) and f"{list(desc.shape)}",
                'For caches [blocks, block size, heads, width], pass cache_mode="Norm".',
            )
        yield shapes(
            f"{self.prefix}.caches", fix, status=aclnn.INVALID, keyCache=layout, valueCache=layout
        )

    def cost(self, call: Call, plan: Any) -> Cost:
        return Cost(0, 2 * sum(call[side].nbytes for side in SIDES))


@register
@dataclass(frozen=True, kw_only=True)
class GatherPaKvCache(_PagedCaches):
    """Copies sequences out of two paged caches into `key` and `value`, in place and bit for bit.

    This is ACL's counterpart of PagedCacheLoad, behind `npu_gather_pa_kv_cache`. It also takes
    int64 indices, and offsets or running totals with NZ caches. An offset is rounded down to a
    whole block, and rows that no sequence owns keep their contents.
    """

    is_seq_lens_cumsum: bool = param(
        False, Bool(), "seqLens holds running totals from 0, one more than there are sequences."
    )

    prefix: ClassVar[str] = "gather-cache"
    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "nd": {},
        "nz-totals": {"cache_mode": "pa_nz", "is_seq_lens_cumsum": True},
    }
    checks: ClassVar[tuple[Check, ...]] = gather.SEQUENCE_CHECKS

    def _as_load(self, *, nz: bool, offsets: bool) -> LoadParams:
        return LoadParams(
            kv_cache_cfg="nz" if nz else "nd",
            is_seq_lens_cumsum_mode=self.is_seq_lens_cumsum,
            has_seq_starts=offsets,
        )

    def signature(self) -> Signature:
        rows = {side: f"[tokens, heads{' *' if self.nz else ','} {side} width]" for side in SIDES}
        inputs = (
            *map(self._cache, SIDES),
            Slot("blockTables", "[batch, table width]", None),
            Slot("seqLens", "[batch + 1]" if self.is_seq_lens_cumsum else "[batch]", None),
            *(Slot(side, rows[side], None) for side in SIDES),
            Slot("seqOffset", "[batch]", None, optional=True),
        )
        outputs = tuple(Slot(f"{side}Out", rows[side], None, in_place=side) for side in SIDES)
        return Signature(self.name, inputs, outputs, tuple(self._rules()), table=({},))

    def _rules(self) -> Iterator[Rule]:
        yield from self._dtype_rules()
        indices, text = ["blockTables", "seqLens", "seqOffset"], "indices all int32 or all int64"
        yield aclnn.one_dtype("gather-cache.index-dtype", indices, text, _INDICES)
        wanted: dict[str, Any] = dict.fromkeys(_CACHES, 4) | {"blockTables": 2, "seqLens": 1}
        wanted |= dict.fromkeys(SIDES, 2 if self.nz else 3)
        fix = "NZ rows have no heads axis, and ND rows have one."
        yield ranks("gather-cache.ranks", fix, status=aclnn.INVALID, **wanted)
        yield from self._cache_rules()
        yield shaped(
            "gather-cache.lengths",
            "seqLens",
            "an entry for each row of blockTables" + ", and one more" * self.is_seq_lens_cumsum,
            lambda call: [call.dim("blockTables", 0) + self.is_seq_lens_cumsum],
            "Plain lengths have one entry a sequence; running totals also have a leading 0.",
            status=aclnn.INVALID,
        )
        yield aclnn.each(
            "gather-cache.offsets",
            ["seqOffset"],
            "an offset for each row of blockTables",
            lambda call, desc: (
                desc.shape != call["blockTables"].shape[:1] and f"{list(desc.shape)}"
            ),
            "Give one a sequence, or leave it out.",
        )
        yield from map(self._row_rule, SIDES)
        yield aclnn.as_inferred("gather-cache.outputs", self.infer)

    def _row_rule(self, side: str) -> Rule:
        def expected(call: Call) -> list[int]:
            _, d1, d2, d3 = call[f"{side}Cache"].shape
            return [call.dim("key", 0), *([d1 * d3] if self.nz else [d2, d3])]

        text = "as many rows as key, each a token of its cache"
        fix = "Allocate it for whole tokens of that cache."
        return shaped("gather-cache.rows", side, text, expected, fix, status=aclnn.INVALID)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [call[side] for side in SIDES]

    def unread(self, call: Call, plan: Any) -> Collection[str]:
        return SIDES

    def sanitize(self, call: Call, plan: Any) -> Iterable[Hazard]:
        return gather.check_sequences(self._as_load(nz=self.nz, offsets="seqOffset" in call), call)

    def compute(self, call: Call, plan: Any, spoiled: Collection[int]) -> Mapping[str, Write]:
        return gather.gather(self._as_load(nz=self.nz, offsets="seqOffset" in call), call, spoiled)

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `lengths`, `heads`, `key_width`, `value_width`, `block_size`, `blocks` and
        `table_width`."""
        drawn = load_samples.sample(self._as_load(nz=False, offsets=True), rng, dtype, **sizes)
        arrays = dict(zip(self.signature().slots, drawn.values(), strict=False))
        for side in SIDES if self.nz else ():
            arrays[f"{side}Cache"] = cache_to_nz(arrays[f"{side}Cache"])
            arrays[side] = arrays[side].reshape(len(arrays[side]), -1)
        return arrays

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        outputs = oracle.paged_cache_load(
            *inputs.values(), nz=self.nz, cumulative=self.is_seq_lens_cumsum
        )
        return [output.astype(np.float64) for output in outputs]


@register
@dataclass(frozen=True, kw_only=True)
class ScatterPaKvCache(_PagedCaches):
    """Copies tokens into two paged caches, in place and bit for bit.

    This is ACL's counterpart of ReshapeAndCache, behind `npu_scatter_pa_kv_cache`. Token `t` goes
    to slot `slotMapping[t]`, which is `block * block size + row`; a slot of -1 is skipped. Keys of
    rank 4 and head compression are not modelled.
    """

    prefix: ClassVar[str] = "scatter-cache"
    modes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"nd": {}, "nz": {"cache_mode": "pa_nz"}}
    checks: ClassVar[tuple[Check, ...]] = (SLOT_RANGE, REPEATED_SLOT, POISONED_INDEX)

    def signature(self) -> Signature:
        key, value = (Slot(side, f"[tokens, heads, {side} width]", None) for side in SIDES)
        slots = Slot("slotMapping", "[tokens]", None)
        inputs = (key, self._cache("key"), slots, value, self._cache("value"))
        outputs = tuple(self._cache(side, "Out", f"{side}Cache") for side in SIDES)
        return Signature(self.name, inputs, outputs, tuple(self._rules()), table=({},))

    def _rules(self) -> Iterator[Rule]:
        yield from self._dtype_rules()
        if not self.nz:
            yield aclnn.one_dtype("scatter-cache.nd-dtype", _CACHES, f"{_DATA_TEXT}both", _DATA)
        text = "int32 or int64"
        yield aclnn.one_dtype("scatter-cache.index-dtype", ["slotMapping"], text, _INDICES)
        wanted: dict[str, Any] = dict.fromkeys(SIDES, (3, 4)) | dict.fromkeys(_CACHES, 4)
        fix = "Keep the heads axis, even for one head."
        yield ranks("scatter-cache.ranks", fix, status=aclnn.INVALID, **wanted)
        yield only(
            "scatter-cache.key-rank",
            "for keys [tokens, heads, width]",
            lambda call: call["key"].rank == 4 and "rank 4",
        )
        yield shapes(
            "scatter-cache.tokens",
            "Give a value and a slot for every key; a slot of -1 skips it.",
            status=aclnn.INVALID,
            key="T H *",
            value="T H *",
            slotMapping="T",
        )
        yield from self._cache_rules()
        yield from map(self._row_rule, SIDES)
        yield aclnn.as_inferred("scatter-cache.outputs", self.infer)

    def _row_rule(self, side: str) -> Rule:
        def expected(call: Call) -> list[int | None]:
            _, heads, width = call[side].shape
            if not self.nz:
                return [None, None, heads, width]
            strips, spare = divmod(heads * width, call.dim(f"{side}Cache", 3))
            return [None, 0 if spare else strips, None, None]

        text = f"room for exactly the heads and width of {side}"
        fix = "Allocate it so, in the layout that the cache mode names."
        cache = f"{side}Cache"
        return shaped("scatter-cache.rows", cache, text, expected, fix, status=aclnn.INVALID)

    def infer(self, call: Call) -> Sequence[TensorDesc]:
        return [call[cache] for cache in _CACHES]

    def unread(self, call: Call, plan: Any) -> Collection[str]:
        return _CACHES

    def sanitize(self, call: Call, plan: Any) -> Iterable[Hazard]:
        capacity = Cache.of(call, "keyCacheOut", nz=self.nz).capacity
        return check_slots(call, "slotMapping", call.array("slotMapping"), capacity)

    def compute(self, call: Call, plan: Any, spoiled: Collection[int]) -> Mapping[str, Write]:
        slots = call.array("slotMapping")
        caches = {side: Cache.of(call, f"{side}CacheOut", nz=self.nz) for side in SIDES}
        return {
            cache.slot: cache.write(slots, call.array(side), taint(call, side))
            for side, cache in caches.items()
        }

    def sample(self, rng: np.random.Generator, dtype: np.dtype, **sizes: Any) -> Arrays:
        """Sizes: `lengths`, `heads`, `key_width`, `value_width`, `block_size` and `blocks`."""
        write = WriteParams(kv_cache_cfg="k_cache_v_cache_nz" if self.nz else "k_cache_v_cache")
        drawn = dict(write_samples.sample(write, rng, dtype, **sizes))
        drawn["slotMapping"] = drawn["slots"]
        return {slot.name: drawn[slot.name] for slot in self.signature().inputs}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        given = [inputs[slot] for slot in (*SIDES, *_CACHES, "slotMapping")]
        return [x.astype(np.float64) for x in oracle.reshape_and_cache(*given, nz=self.nz)]
