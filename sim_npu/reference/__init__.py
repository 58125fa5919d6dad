"""What each operator should compute, in float64 NumPy that shares no code with the kernels."""

from . import cache, lists, mla, preprocess, ring, toolkit

__all__ = ["cache", "lists", "mla", "preprocess", "ring", "toolkit"]
