"""PyTorch's gradient scaler, whose search for overflow has no public switch."""

from typing import Any

import torch

from sim_npu.torch_backend.internals import private


class Scaler(torch.amp.GradScaler):
    _dynamic = True
    """Whether it heeds an overflow."""

    def _unscale_grads_(self, *args: Any, **kwargs: Any) -> dict[torch.device, torch.Tensor]:
        overflows = private.unscale_gradients(self, *args, **kwargs)
        for flag in () if self._dynamic else overflows.values():
            flag.zero_()
        return overflows
