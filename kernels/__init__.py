"""Pure jitted JAX: arrays in, arrays out."""

from .bits import Bits
from .decode import Int8, mla_decode
from .prefill import DenseBias, mla_prefill

__all__ = ["Bits", "DenseBias", "Int8", "mla_decode", "mla_prefill"]
