"""All that reaches into PyTorch, beyond its public API."""
