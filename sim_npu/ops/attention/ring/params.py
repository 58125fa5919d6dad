"""The parameters of RingMLA, and its creation rules."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from sim_npu.gate import Rule, parameter
from sim_npu.ops.define.params import Choice, Float, Int, param, reserved
from sim_npu.ops.define.protocol import Operator, reserved_rule


class CalcType(Choice):
    DEFAULT = 0
    FIRST_RING = 1
    FISRT_RING = FIRST_RING  # ATB has this spelling too.


class KernelType(Choice):
    DEFAULT = 0
    HIGH_PRECISION = 1


class MaskType(Choice):
    NO_MASK = 0
    TRIU = 1


class InputLayout(Choice):
    BSND = 0
    BNSD = 1


@dataclass(frozen=True, kw_only=True)
class RingParams(Operator):
    calc_type: int | str = param(
        CalcType.DEFAULT,
        Int(choices=CalcType, prefix="calc_type"),
        "The default merges with the result for earlier chunks; first_ring has none.",
    )
    head_num: int = param(0, Int(), "Query heads.")
    kv_head_num: int = param(0, Int(), "Key and value heads; 0 means headNum.")
    qk_scale: float = param(1.0, Float(), "Multiplies the scores; no 1/sqrt(d) is implied.")
    kernel_type: int | str = param(
        KernelType.HIGH_PRECISION,
        Int(choices=KernelType, prefix="kerneltype"),
        "Only high_precision is accepted.",
    )
    mask_type: int | str = param(
        MaskType.TRIU,
        Int(choices=MaskType, prefix="mask_type"),
        "With triu, query i sees keys 0 to i, however many keys there are.",
    )
    input_layout: int | str = param(
        InputLayout.BSND, Int(choices=InputLayout, prefix="type"), "Only bsnd is accepted."
    )
    rsv: tuple[int, ...] = reserved()

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        """ATB's reader for this operator skips `rsv`."""
        return super().from_json({key: value for key, value in values.items() if key != "rsv"})

    @property
    def merges(self) -> bool:
        return self.calc_type == CalcType.DEFAULT

    @property
    def masked(self) -> bool:
        return self.mask_type == MaskType.TRIU

    @property
    def key_heads(self) -> int:
        return self.kv_head_num or self.head_num

    def creation_rules(self) -> Iterator[Rule]:
        heads, kv_heads = self.head_num, self.kv_head_num
        yield reserved_rule("ring.reserved", self.rsv)
        yield parameter(
            "ring.calc-type",
            "calcType 0 or 1",
            isinstance(self.calc_type, CalcType),
            f"{self.calc_type}",
            f"Use one of {Int(choices=CalcType)}.",
        )
        fix = "Pass the number of query heads."
        yield parameter("ring.heads", "headNum > 0", heads > 0, f"{heads}", fix)
        yield parameter(
            "ring.kv-heads",
            "a kvHeadNum that is 0 or a positive divisor of headNum",
            kv_heads == 0 or (kv_heads > 0 and heads % kv_heads == 0),
            f"{kv_heads} for {heads}",
            "Give every key head the same number of query heads.",
        )
        yield parameter(
            "ring.mask-type",
            "maskType 0 or 1",
            isinstance(self.mask_type, MaskType),
            f"{self.mask_type}",
            f"Use one of {Int(choices=MaskType)}.",
        )
        for name, key, value, only in (
            ("ring.input-layout", "inputLayout", self.input_layout, InputLayout.BSND),
            ("ring.kernel-type", "kernelType", self.kernel_type, KernelType.HIGH_PRECISION),
        ):
            yield parameter(name, f"{key} {only}", value == only, f"{value}", "Leave it out.")
