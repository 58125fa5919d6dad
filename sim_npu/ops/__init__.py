"""Operators. Each is a frozen dataclass of parameters, launched through `Operation`."""

from sim_npu.ops import masks
from sim_npu.ops.base import Operator
from sim_npu.ops.mla import MultiLatentAttention
from sim_npu.ops.registry import from_json, operators

__all__ = ["MultiLatentAttention", "Operator", "from_json", "masks", "operators"]
