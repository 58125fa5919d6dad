"""Joining, splitting and reordering tensors."""
