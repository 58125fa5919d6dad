"""`sim-npu exec`."""
