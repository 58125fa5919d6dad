"""The calls that no `TorchCall` can state. Importing a module defines them in `torch.ops`."""

from sim_npu.torch_backend.calls import (
    atb,
    atb_in_place,
    attention,
    caches,
    experts,
    flash,
    formats,
)

__all__ = ["atb", "atb_in_place", "attention", "caches", "experts", "flash", "formats"]
