"""PagedCacheLoad's parameters, slots and rules."""

from collections.abc import Iterator
from dataclasses import dataclass

from sim_npu.gate import Call, Rule, Signature, Slot, Stage, parameter, ranks
from sim_npu.gate.rules import PARAM, RT_FAIL
from sim_npu.gate.signature import Problem
from sim_npu.ops.cache.rules import agree, each, nz_block_size, nz_strips
from sim_npu.ops.define.params import Bool, Choice, Int, param, reserved
from sim_npu.ops.define.protocol import Operator, reserved_rule
from sim_npu.tensor import DType, Format

SIDES = ("key", "value")
_CACHES = ("keyCache", "valueCache")
_MAX_STRIPS = 4608
_HALVES = (DType.FLOAT16, DType.BF16)


class KvCacheCfg(Choice):
    NZ = 0
    ND = 1


@dataclass(frozen=True, kw_only=True)
class LoadParams(Operator):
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

    @property
    def nz(self) -> bool:
        return self.kv_cache_cfg == KvCacheCfg.NZ

    def creation_rules(self) -> Iterator[Rule]:
        yield reserved_rule("cache-load.reserved", self.rsv)
        yield parameter(
            "cache-load.cache-config",
            "kvCacheCfg to be 0 or 1",
            isinstance(self.kv_cache_cfg, KvCacheCfg),
            str(self.kv_cache_cfg),
            f"Use one of: {Int(choices=KvCacheCfg)}.",
        )
        yield parameter(
            "cache-load.nz-options",
            "neither isSeqLensCumsumMode nor hasSeqStarts with NZ caches",
            not (self.nz and (self.is_seq_lens_cumsum_mode or self.has_seq_starts)),
            "hasSeqStarts" if self.has_seq_starts else "isSeqLensCumsumMode",
            "Pass plain lengths and slice the block table, or use ND caches (kvCacheCfg 1).",
        )

    def signature(self) -> Signature:
        caches, rows, outputs = zip(*(_side(self, side) for side in SIDES), strict=True)
        lengths = "[batch + 1]" if self.is_seq_lens_cumsum_mode else "[batch]"
        inputs = [
            *caches,
            Slot("blockTables", "[batch, table width]", DType.INT32),
            Slot("contextLens", lengths, DType.INT32),
            *rows,
        ]
        pairs = [(dtype, dtype) for dtype in (*_HALVES, DType.INT8)]
        if self.nz:
            pairs += [(DType.INT8, half) for half in _HALVES]
        else:
            inputs.append(Slot("seqStarts", "[batch]", DType.INT32, optional=True))
        table = tuple(dict(zip(SIDES, pair, strict=True)) for pair in pairs)
        return Signature(self.name, tuple(inputs), outputs, tuple(_rules(self)), table)


def _side(p: LoadParams, side: str) -> tuple[Slot, Slot, Slot]:
    """A cache, the rows that it is gathered into, and those rows as an output."""
    row = f"{side} width" if p.nz else f"heads, {side} width"
    shape = (
        f"[blocks, {row} / strip, block size, strip]" if p.nz else f"[blocks, block size, {row}]"
    )
    return (
        Slot(f"{side}Cache", shape, side, Format.FRACTAL_NZ if p.nz else Format.ND),
        Slot(side, f"[tokens, {row}]", side),
        Slot(f"{side}Out", f"[tokens, {row}]", side, in_place=side),
    )


def _rules(p: LoadParams) -> Iterator[Rule]:
    """The device checks ranks late, so the rules before that read extents that may be missing."""

    def misfit(call: Call, slot: str) -> Problem:
        _, d1, d2, d3 = (call.dim(f"{slot.removesuffix('Out')}Cache", axis) for axis in range(4))
        row = [d1 * d3] if p.nz else [d2, d3]
        fits = all(call.dim(slot, axis) == size for axis, size in enumerate(row, 1))
        return not fits and f"{list(call[slot].shape)} for rows of {row}"

    def miscount(call: Call, slot: str) -> Problem:
        batch, count = call.dim("blockTables", 0), call.dim(slot, 0)
        return count != batch + p.is_seq_lens_cumsum_mode and f"{count} for {batch} rows"

    fitting = "rows as wide as its cache's " + ("dim 1 x dim 3" if p.nz else "dims 2 and 3")
    refit = "Allocate it for whole tokens of that cache."
    paired = "Allocate the two caches block for block."
    yield from each(
        "cache-load.output", ["keyOut", "valueOut"], fitting, misfit, refit, stage=Stage.SETUP
    )
    yield agree("cache-load.blocks", "valueCache", "keyCache", {0: "blocks"}, paired)
    yield agree("cache-load.tokens", "value", "key", {0: "tokens"}, "Give both as many rows.")
    if p.nz:
        yield from nz_block_size("cache-load.block-size")
    else:
        axes = {1: "block size", 2: "heads"}
        yield agree("cache-load.block-shape", "valueCache", "keyCache", axes, paired)
        yield from each(
            "cache-load.block-shape",
            ["keyCache"],
            "a block size (dim 1)",
            lambda call, slot: not call.dim(slot, 1) and str(list(call[slot].shape)),
            "An ND cache is [blocks, block size, heads, width].",
        )
    yield from each(
        "cache-load.lengths",
        ["contextLens"],
        "an entry for each row of blockTables" + ", and one more" * p.is_seq_lens_cumsum_mode,
        miscount,
        "Plain lengths have one entry a sequence; running totals also have a leading 0.",
    )
    wanted: dict = {"keyCache": 4, "valueCache": 4, "blockTables": 2, "contextLens": 1}
    wanted |= dict.fromkeys(SIDES, 2 if p.nz else 3)
    yield ranks("cache-load.rank", "NZ rows have no heads axis, and ND rows have one.", **wanted)
    yield from _nz_rules() if p.nz else _nd_rules(p)
    yield from each(
        "cache-load.row", SIDES, fitting, misfit, refit, status=RT_FAIL, stage=Stage.HOST
    )
    yield from each(
        "cache-load.block-bytes",
        _CACHES,
        "blocks of less than 2 GiB",
        lambda call, slot: (
            (size := call[slot].nbytes // call.dim(slot, 0)) >= 2**31 and f"{size} bytes"
        ),
        "Use a smaller block size.",
        status=PARAM,
        stage=Stage.PLAN,
    )


def _nz_rules() -> Iterator[Rule]:
    yield from nz_strips("cache-load.strip")
    yield from each(
        "cache-load.strip-count",
        _CACHES,
        f"at most {_MAX_STRIPS} strips (dim 1)",
        lambda call, slot: call.dim(slot, 1) > _MAX_STRIPS and str(call.dim(slot, 1)),
        "Split the heads over several caches.",
    )


def _nd_rules(p: LoadParams) -> Iterator[Rule]:
    def misaligned(call: Call, slot: str) -> Problem:
        size = call.dim(slot, 2) * call.dim(slot, 3) * call[slot].dtype.atb_size
        return size % 32 != 0 and f"{size} bytes"

    fix = "ND mode needs it even without hasSeqStarts; then any int32 vector will do."
    yield ranks("cache-load.starts-rank", fix, seqStarts=1)
    text = "tokens (dim 2 x dim 3) that fill a multiple of 32 bytes"
    yield from each("cache-load.token-bytes", _CACHES, text, misaligned, "Pad the width.")
    if p.has_seq_starts:
        fix = "Give one start a sequence."
        yield agree("cache-load.starts", "seqStarts", "blockTables", {0: "sequences"}, fix)
