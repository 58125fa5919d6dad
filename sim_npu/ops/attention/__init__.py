"""Attention, and the merging of its partial results."""
