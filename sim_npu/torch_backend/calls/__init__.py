"""The calls that no `TorchCall` can state. Importing a module defines them in `torch.ops`."""

from sim_npu.torch_backend.calls import atb, attention, caches, formats

__all__ = ["atb", "attention", "caches", "formats"]
