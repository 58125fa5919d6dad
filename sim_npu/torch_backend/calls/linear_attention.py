"""What the calls of linear attention do beside their launch, which only PyTorch's side can see."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from sim_npu.ops.linear_attention.acl import ARGUMENTS
from sim_npu.ops.linear_attention.switches import RAW
from sim_npu.torch_backend.calls.bridge import copy_of, unsupported
from sim_npu.torch_backend.calls.modes import in_earnest
from sim_npu.torch_backend.calls.overloads import define
from sim_npu.torch_backend.calls.refusals import EMPTY_INPUT, POOL_LAYOUT, SHARED_STORAGE
from sim_npu.torch_backend.calls.wrapping import on_host, require_elements
from sim_npu.torch_backend.tensors import memory


@in_earnest
def _check_filled(call: str, a: SimpleNamespace, lengths: str = "") -> None:
    """The gate takes an empty tensor for an absent one, but to the device it has a wrong shape.

    Argument `lengths` has one entry more than there are requests. A batch may have none of those,
    or no tokens, and its inputs are then rightly empty.
    """
    given = {name: x for name, x in vars(a).items() if memory.on_npu(x)}
    tokens = next(iter(given.values()), None)
    if tokens is None or not tokens.numel() or (lengths in given and given[lengths].numel() == 1):
        return
    for name, x in given.items():
        if not x.numel():
            problem = f"{call} {name}: expected elements, got shape {list(x.shape)}"
            raise EMPTY_INPUT.error(problem, "To leave an input out, pass None.")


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
    _check_filled(call, a, "query_start_loc")
    _check_pool(call, a, "conv_states" if "conv_states" in vars(a) else "conv_state")


@in_earnest
def _check_recurrent(call: str, a: SimpleNamespace) -> None:
    """Only the newer of its two kernels refuses an empty batch, or an input inside the pool."""
    _check_filled(call, a, "actual_seq_lengths")
    _check_pool(call, a, "state")
    if not (any(map(vars(a).get, RAW)) or a.ssm_state_indices.ndim == 2):
        return
    require_elements(call, a, "query")
    given = {name: memory.buffer(x) for name, x in vars(a).items() if memory.on_npu(x)}
    pool = given.pop("state", None)
    for name, buffer in given.items():
        if pool and buffer and pool.overlaps(buffer):
            raise SHARED_STORAGE.error(f"{call} state: expected bytes of its own, got {name}'s")


def _check_acl_recurrent(call: str, a: SimpleNamespace) -> None:
    _check_filled(call, a)
    _check_pool(call, a, "state")


def _check_kimi(call: str, a: SimpleNamespace) -> None:
    _check_filled(call, a, "cu_seqlens")
    _check_pool(call, a, "initial_state", dense=2)


CHECKS: dict[str, Callable[[str, SimpleNamespace], None]] = {
    "causal_conv1d_fn": _check_convolution,
    "causal_conv1d_update": _check_convolution,
    "recurrent_gated_delta_rule": _check_recurrent,
    "npu_recurrent_gated_delta_rule": _check_acl_recurrent,
    "recurrent_kda": _check_kimi,
    "chunk_gated_delta_rule_fwd": _check_filled,
    "npu_chunk_gated_delta_rule": _check_filled,
    "chunk_kda_fwd": _check_filled,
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
