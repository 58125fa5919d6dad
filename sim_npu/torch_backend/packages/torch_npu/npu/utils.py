"""How the device treats an overflow, and a few of its lesser functions."""

import math
import os
import warnings

import torch

from sim_npu.errors import UnsupportedError
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.tensors import memory
from torch_npu.npu._devices import get_soc_version as get_soc_version
from torch_npu.npu.streams import Stream


def is_support_inf_nan() -> bool:
    """Whether an overflow gives infinity. If not, the device saturates and sets a flag."""
    return backend.device().chip.has_bf16 and os.environ.get("INF_NAN_MODE_ENABLE") != "0"


def _refuse_saturation(call: str) -> None:
    if not is_support_inf_nan():
        raise UnsupportedError(
            f"{call}: saturation is not modelled. Use an A2 or later chip, and leave "
            "INF_NAN_MODE_ENABLE unset."
        )


def get_npu_overflow_flag() -> bool:
    _refuse_saturation("get_npu_overflow_flag")
    raise RuntimeError("This chip keeps no overflow flag. Use npu_check_overflow.")


def clear_npu_overflow_flag() -> None:
    _refuse_saturation("clear_npu_overflow_flag")
    warnings.warn("This chip keeps no overflow flag, so none is cleared.", stacklevel=2)


def npu_check_overflow(grad: torch.Tensor | float) -> bool:
    """Whether the sum, in float32, is infinite or NaN."""
    _refuse_saturation("npu_check_overflow")
    if not isinstance(grad, torch.Tensor | float):
        raise RuntimeError(f"npu_check_overflow: expected a tensor or a float, got {grad!r}.")
    return not math.isfinite(grad if isinstance(grad, float) else grad.float().sum().item())


def _erase_stream(tensor: torch.Tensor, stream: Stream) -> None:
    """Undoes `tensor.record_stream(stream)`."""
    if (whole := memory.allocation(tensor).buffer) is not None:
        whole.lease.recorded -= {stream.inner.queue}
