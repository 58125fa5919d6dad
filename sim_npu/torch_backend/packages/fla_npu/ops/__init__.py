"""The operators."""

from fla_npu.ops import ascendc
