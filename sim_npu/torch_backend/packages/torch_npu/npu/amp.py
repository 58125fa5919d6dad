"""Mixed precision."""

import functools

import torch

from sim_npu.errors import UnsupportedError

autocast = functools.partial(torch.autocast, "npu")
custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="npu")
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type="npu")


class GradScaler(torch.amp.GradScaler):
    """PyTorch's own, with the arguments of `torch_npu`'s."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        if enabled and not dynamic:
            raise UnsupportedError("torch.npu.amp.GradScaler: only dynamic=True is modelled.")
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
