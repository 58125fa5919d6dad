"""What the calls of linear attention do beside their launch, which only PyTorch's side can see."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from sim_npu.ops.linear_attention.decode import ARGUMENTS
from sim_npu.torch_backend.calls.bridge import copy_of, unsupported
from sim_npu.torch_backend.calls.overloads import define
from sim_npu.torch_backend.calls.wrapping import on_host


def left_out(call: str, **arguments: Any) -> None:
    """Raises for any of these arguments, which we do not model, that is not `None`."""
    unsupported(call, SimpleNamespace(**arguments), **dict.fromkeys(arguments))


def host_list(call: str, name: str, values: Any) -> Sequence[int] | None:
    if isinstance(values, torch.Tensor):
        return on_host(call, SimpleNamespace(**{name: values}), name).flatten().tolist()
    return values if values is None else list(values)


def zero_states(
    k: torch.Tensor, v: torch.Tensor, offsets: torch.Tensor | None, v_first: bool
) -> torch.Tensor:
    """A float32 pool with a slot for each request."""
    count = (len(v) if v.ndim == 4 else 1) if offsets is None else max(offsets.numel() - 1, 1)
    matrix = (*v.shape[-1:], *k.shape[-1:]) if v_first else (*k.shape[-1:], *v.shape[-1:])
    return v.new_zeros((count, *v.shape[-2:-1], *matrix), dtype=torch.float32)


@define(
    "npu", f"npu_recurrent_gated_delta_rule_functional({ARGUMENTS.format('')}) -> (Tensor, Tensor)"
)
def _on_a_copy(a: SimpleNamespace) -> tuple[torch.Tensor, torch.Tensor]:
    """`npu_recurrent_gated_delta_rule` on a copy of the pool, which it returns too."""
    given = {name: vars(a)[name] for name in a.given} | {"state": copy_of(a.state)}
    return torch.ops.npu.npu_recurrent_gated_delta_rule(**given), given["state"]
