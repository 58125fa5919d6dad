"""Paged, dense and sparse attention, their back ends and their gradients."""
