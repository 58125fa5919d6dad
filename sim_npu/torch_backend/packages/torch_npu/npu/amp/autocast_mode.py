"""PyTorch's autocast, with the device filled in."""

import functools

import torch

from sim_npu.torch_backend.internals import private

custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="npu")
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type="npu")


class autocast(torch.autocast):
    @private.untraced  # After a graph break, Dynamo would fail on the half-made object.
    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        if isinstance(enabled, torch.dtype):
            raise TypeError(f"autocast: `enabled` comes first. Write autocast(dtype={enabled}).")
        super().__init__("npu", dtype, enabled, cache_enabled)
