"""ATB's small operators, from which a layer is built."""

from sim_npu.ops.blocks.copies import Concat, Split, Transpose
from sim_npu.ops.blocks.rms_norm import RmsNorm
from sim_npu.ops.blocks.rope import Rope

__all__ = ["Concat", "RmsNorm", "Rope", "Split", "Transpose"]
