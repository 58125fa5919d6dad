"""`sim-npu run`."""
