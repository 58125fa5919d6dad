"""`npu_geglu` for a tensor on the CPU: diffusers calls it wherever its model is."""

import torch

from sim_npu.torch_backend.calls.refusals import HOST_OPERAND
from sim_npu.torch_backend.calls.wrapping import warn


def _geglu(
    input: torch.Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    warn(HOST_OPERAND, "npu_geglu input: is on the CPU, where the real call may have no kernel")
    value, gate = input.chunk(2, dim)[:: -1 if activate_left else 1]
    gelu = torch.nn.functional.gelu(gate, approximate="tanh" if approximate else "none")
    return value * gelu, gelu


_LIBRARY = torch.library.Library("npu", "IMPL")
for _key in ("CPU", "AutogradCPU"):
    _LIBRARY.impl("npu_geglu", _geglu, _key)
