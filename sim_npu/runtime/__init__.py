"""The launch path and its context."""

from sim_npu.runtime.context import Context
from sim_npu.runtime.operation import Operation

__all__ = ["Context", "Operation"]
