"""ReshapeAndCache: scatters tokens into a paged cache."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from sim_npu.errors import Hazard
from sim_npu.gate import ATB, Call, Rule, Stage, ranks, shapes
from sim_npu.gate.rules import PARAM, RT_FAIL
from sim_npu.ops.cache.reshape_and_cache import compression
from sim_npu.ops.cache.rules import CACHES, each, nz_block_size, nz_strips
from sim_npu.ops.cache.slots import REPEATED_SLOT, SLOT_RANGE, Cache, check_slots, distinct_slots
from sim_npu.ops.define import Choice, Declared, Int, Require, Rules, param, register, reserved
from sim_npu.ops.define.poison import POISONED_INDEX, taint
from sim_npu.ops.define.protocol import Arrays, Case, Cost, Rows, Tolerance, Writes
from sim_npu.ops.define.samples import MAX_SAMPLE_TOKENS, lengths_array, normal
from sim_npu.ops.define.slots import HALVES, T, Tensors
from sim_npu.reference import cache as oracle
from sim_npu.tensor import DType, Format, TensorDesc, cache_to_nz


class CompressType(Choice):
    UNDEFINED = 0
    KVHEAD = 1
    KVHEAD_ROPE = 2


class KvCacheCfg(Choice):
    K_CACHE_V_CACHE = 0
    K_CACHE_V_BYPASS = 1
    K_CACHE_V_CACHE_NZ = 2


@register
class ReshapeAndCache(Declared):
    """Copies tokens into a paged cache, in place and bit for bit.

    Token `t` goes to slot `slots[t]`, which is `block * block size + row`, unless it is negative.

    With compression, head `h` of sequence `b` has its own entry `e = b * heads + h`, and fills
    consecutive slots from `slots[e]`, which must not be negative. `kvhead` keeps the head's last
    `wins[e]` rows. `kvhead_rope` keeps all of them, except that the `wins[e]` rows from
    `offsetIndex[e]` on become one row, their mean; an offset of -1 or of the sequence's length, or
    a window of 0, averages nothing.
    """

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
    modes = {
        "plain": {},
        "key-only": {"kv_cache_cfg": "k_cache_v_bypass"},
        "nz": {"kv_cache_cfg": "k_cache_v_cache_nz"},
        "window": {"compress_type": "kvhead"},
        "average": {"compress_type": "kvhead_rope"},
    }
    checks = (SLOT_RANGE, REPEATED_SLOT, POISONED_INDEX, *compression.CHECKS)
    sizes = {"lengths": (21, 4), "heads": None, "key_width": None, "value_width": None}
    sizes |= {"block_size": 128, "blocks": None}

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
        return cache.write(call.array("slots"), call.data(source), taint(call, source))

    def cost(self, call: Call, plan: Any) -> Cost:
        sources = [call[source] for source in self.sources]
        sums = sum(source.numel for source in sources) if self.averages else 0
        return Cost(sums, 2 * sum(source.nbytes for source in sources))

    def draw(self, rng: np.random.Generator, dtype: np.dtype, size: SimpleNamespace) -> Arrays:
        given = {name: value for name, value in vars(size).items() if value is not None}
        lengths = lengths_array(size.lengths, "lengths")
        tokens, block_size, blocks = int(lengths.sum()), size.block_size, size.blocks
        heads = given.get("heads", 4 if self.compresses else 1)
        key_width = given.get("key_width", 128 if self.compresses else 512)
        value_width = given.get("value_width", key_width if self.compresses else 64)
        if min(tokens, heads, key_width, value_width, block_size, given.get("blocks", 1)) < 1:
            raise ValueError("Every size, and the sum of the lengths, must be at least 1.")
        if blocks is None:
            blocks = tokens * (heads if self.compresses else 1) // block_size + 2
        if (capacity := blocks * block_size) > 2 * MAX_SAMPLE_TOKENS:
            raise ValueError(f"{blocks} blocks of {block_size} tokens are too large to generate.")
        sources, caches = {}, {}
        for source, width in zip(self.sources, (key_width, value_width), strict=False):
            sources[source] = normal(rng, (tokens, heads, width), dtype)
            cache = normal(rng, (blocks, block_size, 1 if self.compresses else heads, width), dtype)
            caches[f"{source}Cache"] = cache_to_nz(cache) if self.nz else cache
        if self.compresses:
            entries = compression.draw_entries(rng, lengths, heads, capacity, self.averages)
            return sources | caches | entries
        return sources | caches | {"slots": distinct_slots(rng, tokens, capacity)}

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        slots = ("key", "value", "keyCache", "valueCache", "slots", "wins", "seqLen", "offsetIndex")
        given: list[Any] = [inputs.get(slot) for slot in slots]
        return [x.astype(np.float64) for x in oracle.reshape_and_cache(*given, nz=self.nz)]

    def tolerance(self, descs: Mapping[str, TensorDesc], output: str) -> Tolerance:
        if not self.averages:
            return Tolerance(0.0)
        return Tolerance(2**-7 if descs["key"].dtype is DType.BF16 else 2**-8)

    def case_data(self, case: Case) -> Arrays:
        (tokens, heads, _), cache = case.descs["key"].shape, case.descs["keyCache"].shape
        capacity = cache[0] * cache[2 if self.nz else 1]
        if not self.compresses:
            indices = {"slots": distinct_slots(case.rng, tokens, capacity)}
        else:
            lengths = case.draw("seqLen").clip(0)
            if case.kind("seqLen") == "customize":
                busy = min(len(lengths), max(capacity // heads, 1))  # Each head needs a slot.
                lengths = np.zeros_like(lengths)
                lengths[:busy] = case.rng.multinomial(tokens, np.full(busy, 1 / busy))
            indices = compression.draw_entries(case.rng, lengths, heads, capacity, self.averages)
        return {slot: data for slot, data in indices.items() if case.kind(slot) == "customize"}
