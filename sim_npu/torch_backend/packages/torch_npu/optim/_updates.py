"""Each fused optimizer's arguments and its update, which is PyTorch's own but for LAMB."""

from typing import Any

import torch
from torch.optim.adadelta import adadelta
from torch.optim.adam import adam
from torch.optim.optimizer import required
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from sim_npu.errors import UnsupportedError
from torch_npu.optim._base import Group, NpuFusedOptimizerBase, State

_LARGEST_NORM = 10
"""LAMB takes a weight's norm to be at most this."""


def _checked(**options: Any) -> Group:
    for name, value in options.items():
        if name == "betas":
            if len(value) != 2 or not all(0 <= beta < 1 for beta in value):
                raise ValueError(f"Invalid betas: {value}. Give two, at least 0 and below 1.")
        elif name == "rho" and not 0 <= value <= 1:
            raise ValueError(f"Invalid rho: {value}. Give one from 0 to 1.")
        elif name != "dampening" and value is not required and not value >= 0:
            raise ValueError(f"Invalid {name}: {value}. Give one that is not negative.")
    return options


def _kept(state: State, weight: torch.Tensor, **wanted: Any) -> list[list[torch.Tensor]]:
    """For each name, a list of that tensor of the state, or an empty one if it is not wanted."""
    for name in wanted:
        if wanted[name] and name not in state:
            is_count = name == "step"
            state[name] = torch.zeros((), device="cpu") if is_count else torch.zeros_like(weight)
    return [[state[name]] if wanted[name] else [] for name in wanted]


def _options(group: Group, names: str) -> Group:
    return {name: group[name] for name in names.split()} | {"foreach": False, "maximize": False}


class NpuFusedSGD(NpuFusedOptimizerBase):
    def __init__(
        self,
        params: Any,
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening.")
        options = _checked(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        super().__init__(params, options | {"nesterov": nesterov})

    def _update(self, weight: torch.Tensor, state: State, group: Group) -> None:
        momenta = [state.get("momentum_buffer")]
        options = _options(group, "lr momentum dampening weight_decay nesterov")
        sgd([weight], [weight.grad], momenta, **options)
        if momenta[0] is not None:
            state["momentum_buffer"] = momenta[0]


class _Adam(NpuFusedOptimizerBase):
    _decouples: bool

    def _update(self, weight: torch.Tensor, state: State, group: Group) -> None:
        kept = _kept(
            state, weight, exp_avg=True, exp_avg_sq=True, max_exp_avg_sq=group["amsgrad"], step=True
        )
        options = _options(group, "lr eps weight_decay amsgrad")
        options["beta1"], options["beta2"] = group["betas"]
        adam([weight], [weight.grad], *kept, decoupled_weight_decay=self._decouples, **options)


class NpuFusedAdam(_Adam):
    _decouples = False

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        options = _checked(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        super().__init__(params, options)


class NpuFusedAdamW(_Adam):
    _decouples = True

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        options = _checked(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        super().__init__(params, options)


class NpuFusedAdadelta(NpuFusedOptimizerBase):
    def __init__(
        self,
        params: Any,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, _checked(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay))

    def _update(self, weight: torch.Tensor, state: State, group: Group) -> None:
        kept = _kept(state, weight, square_avg=True, acc_delta=True, step=True)
        adadelta([weight], [weight.grad], *kept, **_options(group, "lr rho eps weight_decay"))


class NpuFusedRMSprop(NpuFusedOptimizerBase):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        options = _checked(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay)
        super().__init__(params, options | _checked(momentum=momentum, centered=centered))

    def _update(self, weight: torch.Tensor, state: State, group: Group) -> None:
        optional = {"grad_avg": group["centered"], "momentum_buffer": group["momentum"]}
        kept = _kept(state, weight, square_avg=True, **optional, step=True)
        options = _options(group, "lr alpha eps weight_decay momentum centered")
        rmsprop([weight], [weight.grad], *kept, **options)


class NpuFusedLamb(NpuFusedOptimizerBase):
    """LAMB (You et al., 2019) with no correction of bias. With `adam`, its trust ratio is 1."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        adam: bool = False,
        use_global_grad_norm: bool = False,
    ) -> None:
        if use_global_grad_norm:
            raise UnsupportedError(
                "torch_npu.optim.NpuFusedLamb: use_global_grad_norm is not modelled. "
                "Call clip_grad_norm_fused_ before each step."
            )
        options = _checked(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, adam=adam)
        super().__init__(params, options)

    def _update(self, weight: torch.Tensor, state: State, group: Group) -> None:
        [mean], [square], [step] = _kept(state, weight, exp_avg=True, exp_avg_sq=True, step=True)
        grad, (beta1, beta2) = weight.grad, group["betas"]
        step += 1
        mean.lerp_(grad, 1 - beta1)
        square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        update = (mean / (square.sqrt() + group["eps"])).add_(weight, alpha=group["weight_decay"])
        if not group["adam"]:
            size, length = weight.float().norm().clamp(max=_LARGEST_NORM), update.float().norm()
            update *= torch.where((size > 0) & (length > 0), size / length, 1)
        weight.sub_(update, alpha=group["lr"])
