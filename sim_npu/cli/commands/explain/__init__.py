"""`sim-npu explain`."""
