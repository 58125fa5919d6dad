"""Programs import this to have `all_reduce` in a compiled graph. PyTorch traces it unaided."""
