"""ReshapeAndCache's parameters, and the slots and rules of its five modes."""

from collections.abc import Iterator
from dataclasses import dataclass

from sim_npu.gate import HALF, Call, Rule, Signature, Slot, Stage, parameter, ranks, shaped, shapes
from sim_npu.gate.rules import PARAM, RT_FAIL
from sim_npu.gate.signature import Combination, Problem
from sim_npu.ops.cache.rules import agree, each, nz_block_size, nz_strips
from sim_npu.ops.define.params import Choice, Int, param, reserved
from sim_npu.ops.define.protocol import Operator, reserved_rule
from sim_npu.tensor import DType, Format

_MAX_AVERAGED_WIDTH = 16384
_HALVES = (DType.FLOAT16, DType.BF16)


class CompressType(Choice):
    UNDEFINED = 0
    KVHEAD = 1
    KVHEAD_ROPE = 2


class KvCacheCfg(Choice):
    K_CACHE_V_CACHE = 0
    K_CACHE_V_BYPASS = 1
    K_CACHE_V_CACHE_NZ = 2


@dataclass(frozen=True, kw_only=True)
class WriteParams(Operator):
    compress_type: int | str = param(
        CompressType.UNDEFINED,
        Int(choices=CompressType, prefix="COMPRESS_TYPE_"),
        "kvhead keeps each head's last rows; kvhead_rope replaces a span of rows by their mean.",
    )
    kv_cache_cfg: int | str = param(
        KvCacheCfg.K_CACHE_V_CACHE,
        Int(choices=KvCacheCfg),
        "Two ND caches, a key cache alone (bypass), or two NZ caches.",
    )
    rsv: tuple[int, ...] = reserved()

    @property
    def nz(self) -> bool:
        return self.kv_cache_cfg == KvCacheCfg.K_CACHE_V_CACHE_NZ

    @property
    def compresses(self) -> bool:
        return self.compress_type != CompressType.UNDEFINED

    @property
    def averages(self) -> bool:
        return self.compress_type == CompressType.KVHEAD_ROPE

    @property
    def sources(self) -> tuple[str, ...]:
        """The inputs that are written, each to the cache that is named after it."""
        return ("key",) if self.kv_cache_cfg == KvCacheCfg.K_CACHE_V_BYPASS else ("key", "value")

    def creation_rules(self) -> Iterator[Rule]:
        yield reserved_rule("cache-write.reserved", self.rsv)
        for name, key, value, choices in (
            ("compress-type", "compressType", self.compress_type, CompressType),
            ("cache-config", "kvCacheCfg", self.kv_cache_cfg, KvCacheCfg),
        ):
            yield parameter(
                f"cache-write.{name}",
                f"{key} to be 0, 1 or 2",
                isinstance(value, choices),
                str(value),
                f"Use one of: {Int(choices=choices)}.",
            )
        yield parameter(
            "cache-write.compressed-layout",
            "compressType or kvCacheCfg to be 0",
            not (self.compress_type and self.kv_cache_cfg),
            f"{self.compress_type} and {self.kv_cache_cfg}",
            "Compression needs two ND caches.",
        )

    def signature(self) -> Signature:
        sources, caches, outputs = zip(*(_side(self, name) for name in self.sources), strict=True)
        indices = {"slots": "[tokens]"}
        if self.compresses:
            entries = "[batch * heads]"
            indices = {"slots": entries, "wins": entries, "seqLen": "[batch]"}
            indices |= {"offsetIndex": entries} if self.averages else {}
        inputs = (*sources, *caches, *(Slot(*index, DType.INT32) for index in indices.items()))
        return Signature(self.name, inputs, outputs, tuple(_rules(self)), _table(self))


def _side(p: WriteParams, source: str) -> tuple[Slot, Slot, Slot]:
    """A source, its cache, and that cache as an output."""
    width = "width" if p.compresses else f"{source} width"
    dtype = source if p.nz else "half" if p.averages else "data"
    shape = f"[blocks, block size, {1 if p.compresses else 'heads'}, {width}]"
    if p.nz:
        shape = f"[blocks, heads * {width} / strip, block size, strip]"
    format, cache = Format.FRACTAL_NZ if p.nz else Format.ND, f"{source}Cache"
    return (
        Slot(source, f"[tokens, heads, {width}]", dtype),
        Slot(cache, shape, dtype, format),
        Slot(f"{cache}Out", shape, dtype, format, in_place=cache),
    )


def _table(p: WriteParams) -> tuple[Combination, ...]:
    dtypes = (*_HALVES, DType.INT8)
    if p.nz:
        return tuple({"key": key, "value": value} for key in dtypes for value in _HALVES)
    return HALF if p.averages else tuple({"data": dtype} for dtype in dtypes)


def _rules(p: WriteParams) -> Iterator[Rule]:
    caches = [f"{source}Cache" for source in p.sources]
    wanted: dict = dict.fromkeys(p.sources, 3) | dict.fromkeys(caches, 4) | {"slots": 1}
    yield ranks("cache-write.rank", "Keep the heads axis, even for one head.", **wanted)
    if "value" not in p.sources:
        fix = "Give one slot a token, and a cache with the key's heads and width."
        yield shapes("cache-write.key-only", fix, key="N H K", slots="N", keyCache="* * H K")
    else:
        fix = "Give a value for every key."
        yield shapes("cache-write.sources", fix, key="N H K", value="N H V")
        yield from _nz_rules() if p.nz else _nd_rules(p)
    yield from each(
        "cache-write.output",
        [f"{cache}Out" for cache in caches],
        "the descriptor of its cache",
        _unlike_its_cache,
        "Pass the cache itself as the output.",
        stage=Stage.SETUP,
    )
    yield from _kernel_rules(p)


def _unlike_its_cache(call: Call, slot: str) -> Problem:
    output, cache = call[slot], call[slot.removesuffix("Out")]
    return output != cache and f"{list(output.shape)} beside {list(cache.shape)}"


def _nd_rules(p: WriteParams) -> Iterator[Rule]:
    fix = "Allocate the two caches block for block."
    yield shapes("cache-write.blocks", fix, keyCache="B S * *", valueCache="B S * *")
    if not p.compresses:
        fix = "Give each cache the heads and width of its source."
        yield shapes("cache-write.row", fix, keyCache="* * H K", valueCache="* * H V")
        return
    fix = "A compressed cache holds one head a slot, and keys and values are equally wide."
    yield shapes(
        "cache-write.head-row", fix, value="* * K", keyCache="* * 1 K", valueCache="* * 1 K"
    )
    yield from each(
        "cache-write.head-width",
        ["key"],
        "a width (dim 2) that is a multiple of 32",
        lambda call, slot: call.dim(slot, 2) % 32 != 0 and str(call.dim(slot, 2)),
        "Pad each head.",
    )


def _nz_rules() -> Iterator[Rule]:
    def misfit(call: Call, slot: str) -> Problem:
        _, heads, width = call[slot.removesuffix("Cache")].shape
        _, strips, _, strip = call[slot].shape
        return strips * strip != heads * width and f"{strips} x {strip} for {heads} x {width}"

    yield from nz_block_size("cache-write.block-size")
    yield from nz_strips("cache-write.strip")
    yield from each(
        "cache-write.strip-count",
        ["keyCache", "valueCache"],
        "strips (dim 1 x dim 3) that add up to its source's heads x width",
        misfit,
        "Allocate heads * width / strip width strips.",
    )


def _kernel_rules(p: WriteParams) -> Iterator[Rule]:
    """What only the kernel layer refuses, after infer-shape has let it through."""
    late: dict = {"status": RT_FAIL, "stage": Stage.HOST}
    if p.nz:
        fix = "Allocate the two caches block for block."
        yield agree("cache-write.nz-blocks", "valueCache", "keyCache", {0: "blocks"}, fix, **late)
    if p.compresses:
        yield ranks("cache-write.lengths", "Give one length a sequence.", seqLen=1, **late)
        for slot in ("slots", "wins", "offsetIndex")[: 2 + p.averages]:
            yield shaped(
                "cache-write.entries",
                slot,
                "one entry for each head of each sequence",
                lambda call: [call.dim("seqLen", 0) * call.dim("key", 1)],
                "Entry b * heads + h belongs to head h of sequence b.",
                **late,
            )
    elif "value" in p.sources:
        fix = "Give one slot a token; -1 skips it."
        yield agree("cache-write.slot-count", "slots", "key", {0: "tokens"}, fix, **late)
    if p.averages:
        yield from each(
            "cache-write.averaged-width",
            ["key"],
            f"a width (dim 2) of at most {_MAX_AVERAGED_WIDTH}",
            lambda call, slot: call.dim(slot, 2) > _MAX_AVERAGED_WIDTH and str(call.dim(slot, 2)),
            "Split it into more heads.",
            **late,
        )
    if p.nz:
        yield from each(
            "cache-write.head-bytes",
            p.sources,
            "heads (dim 2) that fill a multiple of 32 bytes",
            lambda call, slot: (
                (size := call.dim(slot, 2) * call[slot].dtype.atb_size) % 32 != 0
                and f"{size} bytes"
            ),
            "View the heads as one, or pad each.",
            status=PARAM,
            stage=Stage.PLAN,
        )
