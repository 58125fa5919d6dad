"""Packed scales: an int64 with a float32 in its low half, and a 9-bit offset from bit 37."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from sim_npu.errors import Check, Hazard
from sim_npu.gate import Call, Sizes
from sim_npu.ops.define import Declared, Require, Rules, Shapes, T, TorchCall, Writes, register
from sim_npu.ops.define.params import Int, param
from sim_npu.ops.define.rows import row_taint, written
from sim_npu.ops.define.unmodelled import later
from sim_npu.reference import quant as reference
from sim_npu.tensor import DType
from sim_npu.tensor.buffer import Data

UNPACKED = Check(
    "quant.unpacked-scale",
    "warning",
    "An int64 scale holds small integers, which are 0 when they are read as the bits of a float32.",
    "Make it with npu_trans_quant_param, not with .to(torch.int64).",
)
_SMALL = 1 << 23


def shortened(scale: Data) -> Data:
    """A float32 scale without the low 13 bits, which packing loses."""
    return (scale.view(np.int32) & ~0x1FFF).view(np.float32)


def _packed(scale: Data, offset: Data = 0.0) -> Data:
    """Each int64 as its low and high int32, on a last axis, since a card has no 64-bit types."""
    xp = scale.__array_namespace__()
    shift = xp.rint(xp.nan_to_num(offset)).clip(-256, 255).astype(np.int32) & 0x1FF
    halves = shortened(scale).view(np.int32), shift << 5 | 1 << 14
    return xp.stack(xp.broadcast_arrays(*halves), axis=-1)


def pack(scale: np.ndarray, offset: np.ndarray | float = 0.0) -> np.ndarray:
    return _packed(np.ascontiguousarray(scale, np.float32), offset).view(np.int64)[..., 0]


def _halves(call: Call, slot: str) -> Data:
    return call.data(slot, (*call[slot].shape, 2), np.int32)


def packed_scale(call: Call, slot: str) -> Data:
    """The scales that a slot holds, as float32."""
    return _halves(call, slot)[..., 0].view(np.float32)


def packed_offset(call: Call, slot: str) -> Data:
    """The offsets that a slot holds, as float32."""
    return (_halves(call, slot)[..., 1] << 18 >> 23).astype(np.float32)


@jax.jit
def _are_small(halves: jax.Array) -> jax.Array:
    low, high = halves[..., 0], halves[..., 1]
    return ((high == low >> 31) & (low > -_SMALL) & (low < _SMALL)).all()


@dataclass(frozen=True)
class Scales:
    """The values of a product's scale, which may be packed."""

    checks = (UNPACKED,)

    def bounds(self, sizes: Sizes, shapes: Shapes) -> Sequence[float]:
        return [factor / (73**2 * sizes["k"] ** 0.5) for factor in (0.5, 1.5)]

    def sanitize(self, call: Call, slot: str, sizes: Sizes) -> Iterator[Hazard]:
        packed = call[slot].dtype is DType.INT64
        if not packed or (call.on_card and not _are_small(_halves(call, slot))):
            return
        if (largest := np.abs(call.array(slot)).max()) < _SMALL:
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
        packed = _packed(*(call.data(slot) for slot in self.inputs if slot in call))
        return {"y": written(packed, row_taint(call, (), scale=(), offset=()))}
