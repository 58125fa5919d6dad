"""Packed scales: an int64 with a float32 in its low half, and a 9-bit offset from bit 37."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.ops.define import Declared, Require, Rules, Shapes, T, TorchCall, Writes, register
from sim_npu.ops.define.params import Int, param
from sim_npu.ops.define.rows import row_taint, written
from sim_npu.ops.define.unmodelled import later
from sim_npu.reference import quant as reference
from sim_npu.tensor import DType

UNPACKED = Check(
    "quant.unpacked-scale",
    "warning",
    "An int64 scale holds small integers, which are 0 when they are read as the bits of a float32.",
    "Make it with npu_trans_quant_param, not with .to(torch.int64).",
)


def pack(scale: np.ndarray, offset: np.ndarray | float = 0.0) -> np.ndarray:
    """The scale loses its low 13 bits."""
    bits = np.ascontiguousarray(scale, np.float32).view(np.uint32).astype(np.int64)
    shift = np.rint(np.nan_to_num(offset)).clip(-256, 255).astype(np.int64) & 0x1FF
    return bits & ~0x1FFF | shift << 37 | 1 << 46


def unpack(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the offset, as float32."""
    return packed.astype(np.uint32).view(np.float32), (packed << 18 >> 55).astype(np.float32)


@dataclass(frozen=True)
class Scales:
    """The values of a product's scale, which may be packed."""

    checks = (UNPACKED,)

    def bounds(self, sizes: Sizes, shapes: Shapes) -> Sequence[float]:
        return [factor / (73**2 * sizes["k"] ** 0.5) for factor in (0.5, 1.5)]

    def sanitize(self, call: Call, slot: str, sizes: Sizes) -> Iterator[Hazard]:
        packed = call[slot].dtype is DType.INT64
        if packed and (largest := np.abs(call.array(slot)).max()) < 1 << 23:
            yield UNPACKED.found(call, f"{call.label(slot)}: its largest value is {largest}")


@register
class TransQuantParam(Declared):
    """Packs a float32 scale, and an offset, into the int64 that int8 products take.

    The scale's low 13 bits are cleared, bit 46 is set, and bits 37 to 45 hold the rounded offset.
    """

    round_mode: int = param(0, Int(), "Only 0 is modelled.")

    inputs = {
        "scale": T("... n", "float", fill=(0.001, 1)),
        "offset": T("... n", optional=True, fill=100, shape_rule=None),
    }
    outputs = {"y": T("... widest", "int64")}
    sizes, oracle = {"n": 32}, reference.pack_scale
    torch = TorchCall(
        "npu::npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor"
    )

    @property
    def rules(self) -> Rules:
        fits = "not offset or broadcasts(offset.shape, scale.shape)"
        fits += " or offset.rank == scale.rank == n == 1"
        return [
            *later(self.prefix, self, round_mode=(1,)),
            Require("round-mode", "round_mode == 0", "Leave it out."),
            Require("offset", fits, "Give one offset, or one for each scale."),
        ]

    def known_axes(self, shapes: Shapes) -> Sizes:
        return {"widest": max((*shape[-1:], 1)[0] for shape in shapes.values())}

    def compute(self, call: Call, plan: Sizes, spoiled: Collection[int]) -> Writes:
        packed = pack(*(call.array(slot) for slot in self.inputs if slot in call))
        return {"y": written(packed, row_taint(call, (), scale=(), offset=()))}
