"""PagedCacheLoad: gathers sequences out of a paged cache."""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import ATB, Call, Rule, Stage, ranks
from sim_npu.gate.rules import PARAM, RT_FAIL
from sim_npu.gate.signature import Combination
from sim_npu.ops.cache.paged_cache_load import gather
from sim_npu.ops.cache.paged_cache_load.gather import SIDES
from sim_npu.ops.cache.rules import CACHES, each, nz_block_size, nz_strips
from sim_npu.ops.define import Bool, Choice, Declared, Int, Require, Rules, param, reserved
from sim_npu.ops.define.protocol import EXACT, Arrays, Case, Cost, Writes
from sim_npu.ops.define.registry import register
from sim_npu.ops.define.samples import lengths_array, normal, paged_cache
from sim_npu.ops.define.slots import HALVES, T, Tensors
from sim_npu.reference import cache as oracle
from sim_npu.tensor import DType, Format, cache_to_nz

_WIDEST_NZ_TABLE = 10223

WIDE_TABLE = Check(
    "cache-load.wide-table",
    "error",
    f"In NZ mode, a block table over {_WIDEST_NZ_TABLE} wide overflows the core's own memory.",
    "Trim the table to the blocks in use.",
)
OUTPUT_RANK = Check(
    "cache-load.output-rank",
    "warning",
    "An output has another rank than its input. It is filled as if it had that input's shape.",
    "Pass key and value themselves as the outputs.",
)


class KvCacheCfg(Choice):
    NZ = 0
    ND = 1


@register
class PagedCacheLoad(Declared):
    """Copies sequences out of two paged caches into `key` and `value`, in place and bit for bit.

    The sequences are packed back to back, and rows that none of them owns keep their contents.
    A start is rounded down to a whole block. Loading a slot that was never written is no error:
    its row counts as uninitialised, and is reported if something attends to it.
    """

    kv_cache_cfg: int | str = param(
        KvCacheCfg.NZ,
        Int(8, choices=KvCacheCfg, prefix="K_CACHE_V_CACHE_"),
        "The caches' layout. ReshapeAndCache numbers its layouts differently.",
    )
    is_seq_lens_cumsum_mode: bool = param(
        False, Bool(), "contextLens holds running totals, one more than there are sequences."
    )
    has_seq_starts: bool = param(
        False, Bool(), "Each sequence is read from the block that holds its seqStarts entry."
    )
    rsv: tuple[int, ...] = reserved()

    dialect, prefix = ATB, "cache-load"
    modes = {
        "nd": {"kv_cache_cfg": "nd"},
        "nd-totals": {"kv_cache_cfg": "nd", "is_seq_lens_cumsum_mode": True},
        "nd-starts": {"kv_cache_cfg": "nd", "has_seq_starts": True},
        "nz": {"kv_cache_cfg": "nz"},
    }
    checks = (*gather.CHECKS, WIDE_TABLE, OUTPUT_RANK)
    sizes = {"lengths": (130, 20), "heads": 1, "key_width": 512, "value_width": 64}
    sizes |= {"block_size": 128, "blocks": None, "table_width": None}

    @property
    def nz(self) -> bool:
        return self.kv_cache_cfg == KvCacheCfg.NZ

    @property
    def inputs(self) -> Tensors:
        slot, dtypes = functools.partial(T, shape_rule=None), (*HALVES, DType.INT8)
        caches, rows = {}, {}
        for side in SIDES:
            row = f"{side}_width" if self.nz else f"heads {side}_width"
            axes = (
                f"blocks {side}_strips block_size strip" if self.nz else f"blocks block_size {row}"
            )
            format = Format.FRACTAL_NZ if self.nz else Format.ND
            caches[f"{side}Cache"] = slot(axes, dtypes, format=format)
            rows[side] = slot(f"tokens {row}", f"{side}Cache")
        lengths = slot("batch+1" if self.is_seq_lens_cumsum_mode else "batch", "int32")
        indices = {"blockTables": slot("batch table_width", "int32"), "contextLens": lengths}
        starts = {} if self.nz else {"seqStarts": slot("batch", "int32", optional=True)}
        return caches | indices | rows | starts

    @property
    def outputs(self) -> Tensors:
        return {f"{s}Out": T(self.inputs[s].axes, in_place=s, tolerance=EXACT) for s in SIDES}

    def table(self) -> tuple[Combination, ...]:
        mixed = [(DType.INT8, half) for half in HALVES if self.nz]
        pairs = [*((dtype, dtype) for dtype in (*HALVES, DType.INT8)), *mixed]
        return tuple(dict(zip(CACHES, pair, strict=True)) for pair in pairs)

    @property
    def rules(self) -> Rules:
        return list(self._listed())

    def _listed(self) -> Iterator[Require | Rule]:
        """The device checks ranks late, so earlier rules read extents that may be missing."""
        yield Require("cache-config", "kv_cache_cfg in (0, 1)", 'Use "nz" or "nd".')
        fix = "Pass plain lengths and slice the block table, or use ND caches (kvCacheCfg 1)."
        yield Require(
            "nz-options", "kv_cache_cfg or not (is_seq_lens_cumsum_mode or has_seq_starts)", fix
        )
        refit, paired = "Allocate it for whole tokens of its cache.", "Allocate both caches alike."
        row = "dim({0}%s, 1) == dim({0}Cache, 1) * dim({0}Cache, 3)"
        if not self.nz:
            row = "(dim({0}%s, 1), dim({0}%s, 2)) == (dim({0}Cache, 2), dim({0}Cache, 3))"
        yield from each("output", SIDES, row.replace("%s", "Out"), refit, stage=Stage.SETUP)
        yield Require("blocks", "dim(valueCache, 0) == dim(keyCache, 0)", paired)
        yield Require("tokens", "dim(value, 0) == dim(key, 0)", "Give both as many rows.")
        if self.nz:
            yield from nz_block_size()
        else:
            yield from each(
                "block-shape", "12", "dim(valueCache, {0}) == dim(keyCache, {0})", paired
            )
            yield Require("block-shape", "keyCache.rank > 1", "It is [blocks, size, heads, width].")
        fix = "Plain lengths have one entry a sequence; running totals also have a leading 0."
        count = "dim(contextLens, 0) == dim(blockTables, 0) + is_seq_lens_cumsum_mode"
        yield Require("lengths", count, fix)
        wanted: dict = {"keyCache": 4, "valueCache": 4, "blockTables": 2, "contextLens": 1}
        wanted |= dict.fromkeys(SIDES, 2 if self.nz else 3)
        yield ranks("cache-load.rank", "NZ rows have no heads axis; ND rows have one.", **wanted)
        if self.nz:
            yield from nz_strips()
            yield from each("strip-count", CACHES, "dim({0}, 1) <= 4608", "Split the heads.")
        else:
            fix = "ND mode needs it even without hasSeqStarts; then any int32 vector will do."
            yield ranks("cache-load.starts-rank", fix, seqStarts=1)
            aligned = "dim({0}, 2) * dim({0}, 3) * {0}.dtype.atb_size % 32 == 0"
            yield from each("token-bytes", CACHES, aligned, "Pad the width.")
            if self.has_seq_starts:
                fix = "Give one start a sequence."
                yield Require("starts", "dim(seqStarts, 0) == dim(blockTables, 0)", fix)
        yield from each(
            "row", SIDES, row.replace("%s", ""), refit, status=RT_FAIL, stage=Stage.HOST
        )
        small, fix = "{0}.nbytes / dim({0}, 0) < 2**31", "Use a smaller block size."
        yield from each("block-bytes", CACHES, small, fix, status=PARAM, stage=Stage.PLAN)

    @property
    def _reading(self) -> gather.Reading:
        return gather.Reading(self.nz, self.is_seq_lens_cumsum_mode, self.has_seq_starts)

    def unread(self, call: Call, plan: Any) -> Collection[str]:
        return SIDES if self.has_seq_starts else (*SIDES, "seqStarts")

    def sanitize(self, call: Call, plan: Any) -> Iterable[Hazard]:
        for side in SIDES:
            given, expected = call[f"{side}Out"], call[side]
            if given.rank != expected.rank:
                problem = f"is {list(given.shape)}, but {side} is {list(expected.shape)}"
                yield OUTPUT_RANK.found(call, f"{call.label(f'{side}Out')}: {problem}")
        if self.nz and (width := call.dim("blockTables", 1)) > _WIDEST_NZ_TABLE:
            problem = f"is {width} wide, and the core holds {_WIDEST_NZ_TABLE} entries"
            yield WIDE_TABLE.found(call, f"{call.label('blockTables')}: {problem}")
        yield from gather.check_sequences(self._reading, call)

    def compute(self, call: Call, plan: Any, spoiled: Collection[int]) -> Writes:
        return gather.gather(self._reading, call, spoiled)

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
