"""Scaling the loss, so that small gradients survive float16."""

import torch
from torch.amp.grad_scaler import OptState as OptState

from sim_npu.torch_backend.internals.scaling import Scaler


class GradScaler(Scaler):
    """Without `dynamic` the scale stays as it is given, and no step is skipped."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        if new_scale is None and not self._dynamic:
            new_scale = float(self.get_scale())
        super().update(new_scale)
