"""Pure jitted JAX: arrays in, arrays out."""

from .bits import Bits

__all__ = ["Bits"]
