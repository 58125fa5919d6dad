"""ReshapeAndCache's parameters, and the slots and rules of its five modes."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from sim_npu.gate import ATB, Rule, Stage, ranks, shapes
from sim_npu.gate.rules import PARAM, RT_FAIL
from sim_npu.ops.cache.rules import CACHES, each, nz_block_size, nz_strips
from sim_npu.ops.define import Choice, Declared, Int, Require, Rules, param, reserved
from sim_npu.ops.define.slots import HALVES, T, Tensors
from sim_npu.tensor import DType, Format


class CompressType(Choice):
    UNDEFINED = 0
    KVHEAD = 1
    KVHEAD_ROPE = 2


class KvCacheCfg(Choice):
    K_CACHE_V_CACHE = 0
    K_CACHE_V_BYPASS = 1
    K_CACHE_V_CACHE_NZ = 2


class WriteParams(Declared):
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

    dialect, prefix = ATB, "cache-write"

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

    @property
    def inputs(self) -> Tensors:
        slot, sources, caches = functools.partial(T, shape_rule=None), dict[str, T](), {}
        for name in self.sources:
            width = f"{name}_width"
            dtypes = HALVES if self.averages or name == "value" else (*HALVES, DType.INT8)
            sources[name] = slot(
                f"tokens heads {width}", dtypes if self.nz or not sources else "key"
            )
            caches[f"{name}Cache"] = (
                slot(f"blocks {name}_strips block_size strip", name, format=Format.FRACTAL_NZ)
                if self.nz
                else slot(f"blocks block_size {1 if self.compresses else 'heads'} {width}", name)
            )
        indices = {"slots": "tokens"}
        if self.compresses:
            indices = {"slots": "batch*heads", "wins": "batch*heads", "seqLen": "batch"}
            indices |= {"offsetIndex": "batch*heads"} if self.averages else {}
        return sources | caches | {name: slot(axes, "int32") for name, axes in indices.items()}

    @property
    def outputs(self) -> Tensors:
        caches = CACHES[: len(self.sources)]
        return {f"{name}Out": replace(self.inputs[name], in_place=name) for name in caches}

    @property
    def rules(self) -> Rules:
        return [
            Require("compress-type", "compress_type in (0, 1, 2)", "Leave it out."),
            Require("cache-config", "kv_cache_cfg in (0, 1, 2)", "Leave it out."),
            Require(
                "compressed-layout", "not (compress_type and kv_cache_cfg)", "Use two ND caches."
            ),
            *self._descriptor_rules(),
            *self._kernel_rules(),
        ]

    def _descriptor_rules(self) -> Iterator[Require | Rule]:
        caches = CACHES[: len(self.sources)]
        wanted: dict = dict.fromkeys(self.sources, 3) | dict.fromkeys(caches, 4) | {"slots": 1}
        yield ranks("cache-write.rank", "Keep the heads axis, even for one head.", **wanted)
        if "value" not in self.sources:
            fix = "Give one slot a token, and a cache with the key's heads and width."
            yield shapes("cache-write.key-only", fix, key="N H K", slots="N", keyCache="* * H K")
        else:
            yield shapes(
                "cache-write.sources", "Give each key a value.", key="N H K", value="N H V"
            )
            yield from self._nz_rules() if self.nz else self._nd_rules()
        fix = "Pass the cache itself as the output."
        yield from each("output", caches, "{0}Out == {0}", fix, stage=Stage.SETUP)

    def _nd_rules(self) -> Iterator[Require | Rule]:
        fix = "Allocate the two caches block for block."
        yield shapes("cache-write.blocks", fix, keyCache="B S * *", valueCache="B S * *")
        if not self.compresses:
            fix = "Give each cache the heads and width of its source."
            yield shapes("cache-write.row", fix, keyCache="* * H K", valueCache="* * H V")
            return
        fix = "A compressed cache holds one head a slot, and keys and values are equally wide."
        yield shapes(
            "cache-write.head-row", fix, value="* * K", keyCache="* * 1 K", valueCache="* * 1 K"
        )
        yield Require("head-width", "dim(key, 2) % 32 == 0", "Pad each head.")

    def _nz_rules(self) -> list[Require]:
        fits = "dim({0}Cache, 1) * dim({0}Cache, 3) == heads * {0}_width"
        fix = "Allocate heads * width / strip width strips."
        return [*nz_block_size(), *nz_strips(), *each("strip-count", self.sources, fits, fix)]

    def _kernel_rules(self) -> Iterator[Require | Rule]:
        """What only the kernel layer refuses, after infer-shape has let it through."""
        late: dict = {"status": RT_FAIL, "stage": Stage.HOST}
        if self.nz:
            fix = "Allocate the two caches block for block."
            yield Require("nz-blocks", "dim(valueCache, 0) == dim(keyCache, 0)", fix, **late)
        if self.compresses:
            yield ranks("cache-write.lengths", "Give one length a sequence.", seqLen=1, **late)
            slots = ("slots", "wins", "offsetIndex")[: 2 + self.averages]
            fix = "Entry b * heads + h belongs to head h of sequence b."
            yield from each("entries", slots, "{0}.shape == (dim(seqLen, 0) * heads,)", fix, **late)
        elif "value" in self.sources:
            fix = "Give one slot a token; -1 skips it."
            yield Require("slot-count", "dim(slots, 0) == dim(key, 0)", fix, **late)
        if self.averages:
            yield Require("averaged-width", "key_width <= 16384", "Use more heads.", **late)
        if self.nz:
            aligned, fix = "{0}_width * {0}.dtype.atb_size % 32 == 0", "View the heads as one."
            yield from each(
                "head-bytes", self.sources, aligned, fix, status=PARAM, stage=Stage.PLAN
            )
