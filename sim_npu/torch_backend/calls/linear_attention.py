"""What the calls of linear attention do beside their launch, which only PyTorch's side can see."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from sim_npu.ops.linear_attention.acl import ARGUMENTS
from sim_npu.ops.linear_attention.switches import RAW
from sim_npu.torch_backend.calls.bridge import copy_of, unsupported
from sim_npu.torch_backend.calls.modes import in_earnest
from sim_npu.torch_backend.calls.overloads import define
from sim_npu.torch_backend.calls.refusals import POOL_LAYOUT, SHARED_STORAGE
from sim_npu.torch_backend.calls.wrapping import on_host, require_elements
from sim_npu.torch_backend.tensors import memory


@in_earnest
def _check_pool(call: str, a: SimpleNamespace, name: str, dense: int = 1) -> None:
    """The device takes every stride of a pool but those of its last `dense` axes."""
    if (pool := getattr(a, name)) is None or pool.is_contiguous():
        return
    axes = list(zip(pool.stride(), pool.shape, strict=True))
    inner = [(stride, size) for stride, size in axes[: -dense - 1 : -1] if size > 1]
    outer = sorted((stride, size) for stride, size in axes[:-dense] if size > 1)
    span = 1
    for at, (stride, size) in enumerate(inner + outer):
        if stride < span or (stride > span and at < len(inner)):
            got = f"shape {list(pool.shape)} with strides {list(pool.stride())}"
            raise POOL_LAYOUT.error(f"{call} {name}: expected {POOL_LAYOUT.text}, got {got}")
        span += stride * (size - 1)


def _check_convolution(call: str, a: SimpleNamespace) -> None:
    require_elements(call, a, "x")
    _check_pool(call, a, "conv_states" if "conv_states" in vars(a) else "conv_state")


@in_earnest
def _check_recurrent(call: str, a: SimpleNamespace) -> None:
    """Only the newer of its two kernels refuses an empty batch, or an input inside the pool."""
    _check_pool(call, a, "state")
    if not (any(map(vars(a).get, RAW)) or a.ssm_state_indices.ndim == 2):
        return
    require_elements(call, a, "query")
    given = {name: memory.buffer(x) for name, x in vars(a).items() if memory.on_npu(x)}
    pool = given.pop("state", None)
    for name, buffer in given.items():
        if pool and buffer and pool.overlaps(buffer):
            raise SHARED_STORAGE.error(f"{call} state: expected bytes of its own, got {name}'s")


CHECKS: dict[str, Callable[[str, SimpleNamespace], None]] = {
    "causal_conv1d_fn": _check_convolution,
    "causal_conv1d_update": _check_convolution,
    "recurrent_gated_delta_rule": _check_recurrent,
    "npu_recurrent_gated_delta_rule": partial(_check_pool, name="state"),
    "recurrent_kda": partial(_check_pool, name="initial_state", dense=2),
}
"""What comes before each launch."""


def left_out(call: str, **arguments: Any) -> None:
    """Raises for any of these arguments, which we do not model, that is not `None`."""
    for name, value in arguments.items():
        if value is not None:  # Dynamo traces this, and cannot make a namespace.
            unsupported(call, SimpleNamespace(**arguments), **{name: None})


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
    "npu",
    f"npu_recurrent_gated_delta_rule_functional({ARGUMENTS.format('')}) -> (Tensor, Tensor)",
)
def _on_a_copy(a: SimpleNamespace) -> tuple[torch.Tensor, torch.Tensor]:
    """`npu_recurrent_gated_delta_rule` on a copy of the pool, which it returns too."""
    given = {name: vars(a)[name] for name in a.given} | {"state": copy_of(a.state)}
    return torch.ops.npu.npu_recurrent_gated_delta_rule(**given), given["state"]
