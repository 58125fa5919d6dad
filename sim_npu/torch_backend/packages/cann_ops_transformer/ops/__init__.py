"""The calls, which are put here from their declarations; docs/calls.md lists them."""

from sim_npu.torch_backend.calls import overloads
from sim_npu.torch_backend.distributed.mega_moe import get_symm_buffer_for_mega_moe, mega_moe

__all__ = ["get_symm_buffer_for_mega_moe", "mega_moe"]
globals().update(overloads.calls_in("cann_ops_transformer"))
