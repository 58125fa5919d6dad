"""Loaded as `torch_npu.contrib`, where importing a module has an effect."""
