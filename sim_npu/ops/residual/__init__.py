"""Residual connections that a model learns to mix."""
