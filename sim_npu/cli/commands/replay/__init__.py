"""`sim-npu replay`."""
