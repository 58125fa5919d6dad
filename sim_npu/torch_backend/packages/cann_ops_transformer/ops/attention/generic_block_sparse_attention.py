"""Block-sparse attention, and the call that makes its metadata."""

import torch

_calls = torch.ops.cann_ops_transformer
generic_block_sparse_attention = _calls.generic_block_sparse_attention
generic_block_sparse_attention_metadata = _calls.generic_block_sparse_attention_metadata
