"""A device's memory: its accounts, and a model of PyTorch's caching allocator."""
