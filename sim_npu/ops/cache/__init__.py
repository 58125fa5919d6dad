"""Writing and reading key-value caches, alone or fused with the steps before."""
