"""What the fused optimizers share. The device joins their tensors; here each is updated alone."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from sim_npu.errors import LaunchError, UnsupportedError
from sim_npu.torch_backend import absent
from sim_npu.torch_backend.refusals import DROPPED_GRADIENTS
from sim_npu.verdict.callers import caller

Group = dict[str, Any]
State = dict[str, Any]
_NAME = "torch_npu.optim.NpuFusedOptimizerBase"


class _BadArgument(LaunchError, ValueError):
    """For code that catches either."""


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    get_combined_params = absent.function(f"{_NAME}.get_combined_params")
    get_combined_grads = absent.function(f"{_NAME}.get_combined_grads")

    def _update(self, weight: torch.Tensor, state: State, group: Group) -> None:
        raise UnsupportedError(f"{_NAME}: subclasses are not modelled. Use torch.optim.Optimizer.")

    def _with_gradients(self) -> Iterator[tuple[torch.Tensor, Group]]:
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                if not weight.is_npu or weight.dtype not in (torch.float32, torch.float16):
                    raise UnsupportedError(
                        f"torch_npu.optim.{type(self).__name__} at {caller()} has a {weight.dtype} "
                        f"parameter on {weight.device}, and only float32 and float16 ones on the "
                        "npu are modelled. Keep them so and use autocast, or use torch.optim."
                    )
                yield weight, group

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for weight, group in [*self._with_gradients()]:  # A refusal leaves them all unchanged.
                self._update(weight, self.state[weight], group)
        return loss

    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            call = f"{type(self).__name__}.zero_grad at {caller()}"
            error = DROPPED_GRADIENTS.error(f"{call}: set_to_none is not supported")
            raise _BadArgument(error.message, error.status, error.phase, error.rule)
        super().zero_grad(set_to_none=False)

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        """Clips the gradients of all groups together, and returns the norm that they had."""
        weights = [weight for weight, _ in self._with_gradients()]
        # float16 cannot hold the norm of every set of gradients that it can hold.
        norm = torch.nn.utils.get_total_norm([each.grad.float() for each in weights], norm_type)
        torch.nn.utils.clip_grads_with_norm_(weights, max_norm, norm)
        return norm
