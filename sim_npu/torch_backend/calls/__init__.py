"""The calls of `torch_npu`. Importing a module here defines its operators in `torch.ops`."""

from sim_npu.torch_backend.calls import atb, attention, caches, formats, layers

__all__ = ["atb", "attention", "caches", "formats", "layers"]
