"""`sim-npu cases`."""
