"""The calls, which are put here from their declarations; docs/calls.md lists them."""

from sim_npu.torch_backend.calls import overloads

globals().update(overloads.calls_in("cann_ops_transformer"))
