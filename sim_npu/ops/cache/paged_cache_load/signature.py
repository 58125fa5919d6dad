"""PagedCacheLoad's parameters, slots and rules."""

import functools
from collections.abc import Iterator

from sim_npu.gate import ATB, Rule, Stage, ranks
from sim_npu.gate.rules import PARAM, RT_FAIL
from sim_npu.gate.signature import Combination
from sim_npu.ops.cache.rules import CACHES, each, nz_block_size, nz_strips
from sim_npu.ops.define import Bool, Choice, Declared, Int, Require, Rules, param, reserved
from sim_npu.ops.define.protocol import EXACT
from sim_npu.ops.define.slots import HALVES, T, Tensors
from sim_npu.tensor import DType, Format

SIDES = ("key", "value")


class KvCacheCfg(Choice):
    NZ = 0
    ND = 1


class LoadParams(Declared):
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
