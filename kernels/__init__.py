"""Pure jitted JAX: arrays in, arrays out."""

from .bits import Bits
from .decode import Int8, mla_decode

__all__ = ["Bits", "Int8", "mla_decode"]
