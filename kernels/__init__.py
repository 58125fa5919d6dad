"""Pure jitted JAX: arrays in, arrays out."""

from .bits import Bits
from .cache import write_cache
from .decode import mla_decode
from .dense import DenseBias
from .merge import merge_attention
from .paged import Int8
from .prefill import mla_prefill
from .sparse import mla_sparse

__all__ = [
    "Bits",
    "DenseBias",
    "Int8",
    "merge_attention",
    "mla_decode",
    "mla_prefill",
    "mla_sparse",
    "write_cache",
]

if __name__ == "kernels":  # Python was started in a clone, and found this folder on its path.
    from ._handover import hand_over

    hand_over()
