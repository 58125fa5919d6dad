"""PyTorch's own operators on the `npu`."""
