"""Mixture of experts: gating, routing, grouped products and combining."""
