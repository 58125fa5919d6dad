"""Block-sparse attention, and the call that makes its metadata."""

from cann_ops_transformer import ops

generic_block_sparse_attention = ops.generic_block_sparse_attention
generic_block_sparse_attention_metadata = ops.generic_block_sparse_attention_metadata
