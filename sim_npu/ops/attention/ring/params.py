"""The parameters of RingMLA, and its creation rules."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from sim_npu.gate import Rule
from sim_npu.ops.attention.sequences import HEAD_RULES
from sim_npu.ops.define.conditions import Require, at_creation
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
    def heads(self) -> tuple[int, int]:
        """Those of the query, and of the key."""
        return self.head_num, self.kv_head_num or self.head_num

    def creation_rules(self) -> Iterator[Rule]:
        yield reserved_rule("ring.reserved", self.rsv)
        yield from at_creation(
            "ring",
            self,
            Require("calc-type", "calc_type in (0, 1)", f"Use one of {Int(choices=CalcType)}."),
            *HEAD_RULES,
            Require("mask-type", "mask_type in (0, 1)", f"Use one of {Int(choices=MaskType)}."),
            Require("input-layout", "input_layout == 0", "Leave it out."),
            Require("kernel-type", "kernel_type == 1", "Leave it out."),
        )
