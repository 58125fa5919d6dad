"""Where the real package keeps its attention, which some clients import by its full path."""

from cann_ops_transformer.ops.attention import generic_block_sparse_attention
from sim_npu.torch_backend import absent

__all__ = ["generic_block_sparse_attention"]
__getattr__ = absent.guard(__name__)
