"""`sim-npu inspect`."""
