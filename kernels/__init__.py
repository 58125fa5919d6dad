"""Pure jitted JAX: arrays in, arrays out."""

from .bits import Bits
from .decode import Int8, mla_decode
from .merge import merge_attention
from .prefill import DenseBias, mla_prefill

__all__ = ["Bits", "DenseBias", "Int8", "merge_attention", "mla_decode", "mla_prefill"]

if __name__ == "kernels":  # Python was started in a clone, and found this folder on its path.
    from ._handover import hand_over

    hand_over()
