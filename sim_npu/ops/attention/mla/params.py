"""The parameters of MultiLatentAttention, and its creation rules."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sim_npu.gate import Call, Rule, parameter, require
from sim_npu.gate.rules import DIM
from sim_npu.gate.signature import Problem
from sim_npu.ops.define.params import Choice, Float, Int, float32, param, reserved
from sim_npu.ops.define.protocol import Operator, chip_rule, reserved_rule

BLOCK_SIZE = 128
MAX_BATCH = 8192
PAGED_HEADS = (8, 16, 32, 64, 128)


class MaskType(Choice):
    UNDEFINED = 0
    SPEC = 1
    MASK_FREE = 2
    CAUSAL_MASK = 3
    SWA_NORM = 4
    NONE, FREE, CAUSAL, SWA = UNDEFINED, MASK_FREE, CAUSAL_MASK, SWA_NORM


class CalcType(Choice):
    UNDEFINED = 0
    SPEC = 1
    RING = 2
    SPEC_AND_RING = 3
    PREFILL = 4
    DECODE = UNDEFINED


class CacheMode(Choice):
    KVCACHE = 0
    KROPE_CTKV = 1
    INT8_NZCACHE = 2
    NZCACHE = 3


class MaskUseStatusType(Choice):
    UNDEFINED = 0
    BATCH_MASK = 1


class Mode(NamedTuple):
    """What the enum parameters amount to."""

    spec: bool
    ring: bool
    int8: bool
    nz: bool
    """True for INT8 too."""
    has_status: bool


@dataclass(frozen=True, kw_only=True)
class MlaParams(Operator):
    head_num: int = param(0, Int(), "Query heads.")
    qk_scale: float = param(1.0, Float(), "Multiplies the scores; no 1/sqrt(d) is implied.")
    kv_head_num: int = param(0, Int(), "Key and value heads; 1 in the paged modes.")
    mask_type: int | str = param(
        MaskType.UNDEFINED, Int(choices=MaskType, prefix="mask_type"), "Which mask is passed."
    )
    calc_type: int | str = param(
        CalcType.UNDEFINED,
        Int(choices=CalcType, prefix="calc_type"),
        "Undefined is decode. Spec takes several tokens a sequence; ring adds the log-sum-exp.",
    )
    cache_mode: int | str = param(
        CacheMode.KVCACHE,
        Int(8, signed=False, choices=CacheMode),
        "The cache's layout; krope_ctkv is ND. The default is always refused.",
    )
    window_size: int = param(0, Int(signed=False), "Prefill's sliding window, in tokens.")
    mask_use_status_type: int | str = param(
        MaskUseStatusType.UNDEFINED,
        Int(choices=MaskUseStatusType, prefix="mask_use_status_type"),
        "Whether the maskUseStatus input exists.",
    )
    rsv: tuple[int, ...] = reserved()

    @property
    def _prefill(self) -> bool:
        return self.calc_type == CalcType.PREFILL

    @property
    def mask_kind(self) -> Any:
        """The mask type under the short name that prefill and the reference know it by."""
        return (None, "spec", "free", "causal", "swa")[int(self.mask_type)]

    @cached_property
    def mode(self) -> Mode:
        return Mode(
            spec=self.calc_type in (CalcType.SPEC, CalcType.SPEC_AND_RING),
            ring=self.calc_type in (CalcType.RING, CalcType.SPEC_AND_RING),
            int8=self.cache_mode == CacheMode.INT8_NZCACHE,
            nz=self.cache_mode in (CacheMode.INT8_NZCACHE, CacheMode.NZCACHE),
            has_status=self.mask_use_status_type == MaskUseStatusType.BATCH_MASK,
        )

    def creation_rules(self) -> Iterator[Rule]:
        scale = float32(self.qk_scale)
        yield chip_rule("mla.chip")
        yield parameter(
            "mla.scale",
            "0 < qkScale <= 1",
            not (scale <= 0 or scale > 1),  # As on the device, NaN gets through.
            f"{self.qk_scale}",
            "Pass the softmax scale itself, such as 192 ** -0.5.",
        )
        for name, key, value, choices in (
            ("mla.mask-type", "maskType", self.mask_type, MaskType),
            ("mla.calc-type", "calcType", self.calc_type, CalcType),
            ("mla.cache-mode", "cacheMode", self.cache_mode, CacheMode),
        ):
            text, fix = f"{key} 0 to {max(choices).value}", f"Use one of {Int(choices=choices)}."
            yield parameter(name, text, isinstance(value, choices), f"{value}", fix)
        yield from (_prefill_rules if self._prefill else _paged_rules)(self)
        yield reserved_rule("mla.reserved", self.rsv)


def _paged_rules(p: MlaParams) -> Iterator[Rule]:
    mode, masked, mask = p.mode, p.mask_type != MaskType.UNDEFINED, f"maskType {p.mask_type}"
    text = "headNum 8, 16, 32, 64 or 128"
    fix = "Pad the query's heads up to one of these, or change the tensor-parallel size."
    yield parameter("mla.heads", text, p.head_num in PAGED_HEADS, f"{p.head_num}", fix)

    fix = "All heads share one latent cache: set kv_head_num=1."
    yield parameter("mla.kv-heads", "kvHeadNum 1", p.kv_head_num == 1, f"{p.kv_head_num}", fix)

    text = "a cacheMode that keeps latent and rotary caches apart"
    fix = 'Set cache_mode to "krope_ctkv", "nzcache" or "int8_nzcache".'
    split = p.cache_mode != CacheMode.KVCACHE
    yield parameter("mla.split-cache", text, split, f"{p.cache_mode}, the default", fix)

    text, got = "no mask outside the spec modes", f"{mask} with calcType {p.calc_type}"
    fix = 'Drop the mask, or set calc_type to "spec" or "spec_and_ring".'
    yield parameter("mla.mask-needs-spec", text, mode.spec or not masked, got, fix)

    text, fix = "no sliding window in a paged mode", "Only prefill has one."
    yield parameter("mla.paged-window", text, p.mask_type != MaskType.SWA_NORM, mask, fix)

    text = "no mask in a ring mode with an INT8 cache"
    fix = "Drop the mask: INT8 is causal without one."
    yield parameter("mla.int8-ring-mask", text, not (mode.int8 and mode.ring and masked), mask, fix)

    text, fix = "maskUseStatusType 0 or 1", 'Use "undefined" or "batch_mask".'
    status = p.mask_use_status_type
    yield parameter("mla.status-type", text, status in (0, 1), f"{status}", fix)

    text = "maskUseStatus only with calcType spec_and_ring"
    fix = 'Set calc_type="spec_and_ring", or leave mask_use_status_type out.'
    holds = not mode.has_status or (mode.spec and mode.ring)
    yield parameter("mla.status-needs-spec-ring", text, holds, f"calcType {p.calc_type}", fix)


def _prefill_rules(p: MlaParams) -> Iterator[Rule]:
    heads, mask, cache = p.head_num, p.mask_type, p.cache_mode
    fix = "Split the heads over several launches."
    yield parameter("mla.prefill-heads", "headNum 1 to 128", 1 <= heads <= 128, f"{heads}", fix)

    text = "kvHeadNum equal to headNum unless the mask is causal"
    fix = 'Repeat the key heads, or set mask_type="causal_mask".'
    holds = mask == MaskType.CAUSAL_MASK or p.kv_head_num == heads
    yield parameter("mla.prefill-kv-heads", text, holds, f"{p.kv_head_num} and {heads}", fix)

    text, fix = "a maskType other than spec in prefill", 'Use "mask_free" or "causal_mask".'
    yield parameter("mla.prefill-mask", text, mask != MaskType.SPEC, f"{mask}", fix)

    text = "cacheMode krope_ctkv (1) in prefill"
    fix = 'Set cache_mode="krope_ctkv", although prefill reads no cache.'
    yield parameter("mla.prefill-cache-mode", text, cache == CacheMode.KROPE_CTKV, f"{cache}", fix)

    text, fix = "a windowSize above 0 with a sliding-window mask", "Set window_size."
    yield parameter(
        "mla.window-size", text, mask != MaskType.SWA_NORM or p.window_size > 0, "0", fix
    )


def batch_limit(slot: str) -> Rule:
    def got(call: Call) -> Problem:
        return call.dim(slot, 0) > MAX_BATCH and f"{call.dim(slot, 0)}"

    text = f"at most {MAX_BATCH} sequences"
    return require("mla.batch-limit", text, got, "Split the batch.", status=DIM, slot=slot)
