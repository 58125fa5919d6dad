"""Pure jitted JAX: arrays in, arrays out."""

from .attention.decode import mla_decode
from .attention.dense import DenseBias
from .attention.merge import merge_attention
from .attention.paged import Int8
from .attention.prefill import mla_prefill
from .attention.sparse import mla_sparse
from .cache import write_cache
from .core.bits import Bits
from .linear_attention.chunked import delta_rule
from .linear_attention.convolution import causal_conv1d
from .linear_attention.step import delta_rule_step

__all__ = [
    "Bits",
    "DenseBias",
    "Int8",
    "causal_conv1d",
    "delta_rule",
    "delta_rule_step",
    "merge_attention",
    "mla_decode",
    "mla_prefill",
    "mla_sparse",
    "write_cache",
]

if __name__ == "kernels":  # Python was started in a clone, and found this folder on its path.
    from ._handover import hand_over

    hand_over()
