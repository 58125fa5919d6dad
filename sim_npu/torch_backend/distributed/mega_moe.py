"""`cann_ops_transformer`'s layer of experts, as far as vLLM-Ascend's use of it shows.

Clients read `mega_moe`'s signature to choose their path, so it has only keywords that are modelled.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from sim_npu.device.tasks.task import Work
from sim_npu.errors import UnsupportedError
from sim_npu.ops.collective.chips import is_a3
from sim_npu.ops.collective.fused_experts import MegaMoe, Parcels
from sim_npu.tensor import Format
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls import bridge
from sim_npu.torch_backend.calls.experts import table
from sim_npu.torch_backend.calls.wrapping import require_format
from sim_npu.torch_backend.distributed import checks, ragged
from sim_npu.torch_backend.distributed.agreement import Intent
from sim_npu.torch_backend.distributed.communicator import LONGEST_PLACE
from sim_npu.torch_backend.distributed.fused_experts import OnGroup
from sim_npu.torch_backend.distributed.hccl import ProcessGroupHCCL, communicator
from sim_npu.torch_backend.internals import private
from sim_npu.verdict.callers import caller

Tensors = list[torch.Tensor] | None

_CALL, _FACTORY = "mega_moe", "get_symm_buffer_for_mega_moe"
_INT8, _INT4 = 258, 285
_SENT = (_INT8, torch.int8)
"""The two ways to say that rows are quantised to int8."""
_ON_AN_A3 = {
    "ranks": range(2, 65),
    "num_max_tokens_per_rank": range(1, 16385),
    "num_topk": range(1, 17),
    "hidden": range(1024, 8193, 512),
    "intermediate_hidden": range(512, 3073, 256),
}
_FOR_SLEEP = ("_ctx_manager", "context", "ccl_buffer_size")
_FOR_FAULT_TOLERANCE = ("clean_mask_buffer", "update_mask_buffer", "get_local_buffer_tensor")


class _Mega(OnGroup, MegaMoe):
    called, dropped_rows = _CALL, checks.MEGA_DROPPED_ROWS


def _not_modelled(what: str, call: str = _CALL) -> NoReturn:
    raise UnsupportedError(f"{call}: the stand-in does not model {what}.")


def _within_limits(call: str, **sizes: int) -> None:
    """An A2 runs what an A3 does. Whether it takes more is not known."""
    for name, size in sizes.items():
        if size not in (known := _ON_AN_A3[name]):
            steps = f" in steps of {known.step}" * (known.step > 1)
            bounds = f"{name} from {known[0]} to {known[-1]}{steps}"
            if not is_a3(chip := backend.device().chip):
                _not_modelled(f"{name}={size} on {chip.name}, only {bounds}", call)
            raise checks.MEGA_LIMITS.error(f"{call}: expected {bounds}, got {size}")


@dataclasses.dataclass(eq=False)
class SymmBuffer:
    """What the ranks have agreed on. Its size on the device is not known, so it takes no memory."""

    group: Any
    group_name: str
    rank_id: int
    ep_world_size: int
    num_experts: int
    num_max_tokens_per_rank: int
    num_topk: int
    hidden: int
    intermediate_hidden: int
    max_recv_token_num: int
    dispatch_quant_mode: int
    dispatch_quant_out_dtype: Any
    _is_destroyed: bool = dataclasses.field(default=False, init=False)

    def destroy(self) -> None:
        self._is_destroyed = True

    def __getattr__(self, name: str) -> Any:
        if name in _FOR_SLEEP + _FOR_FAULT_TOLERANCE:
            _not_modelled(f"the buffer's {name}", _FACTORY)
        raise AttributeError(f"SymmBuffer has no attribute {name!r}")


@private.between_graphs
def get_symm_buffer_for_mega_moe(
    group: Any,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    *,
    max_recv_token_num: int = 0,
    dispatch_quant_mode: int = 0,
    dispatch_quant_out_dtype: Any = None,
    **others: Any,
) -> SymmBuffer:
    """A collective, to which every rank must bring the same sizes."""
    if others:
        _not_modelled(", ".join(others), _FACTORY)
    if torch.npu.is_current_stream_capturing():
        _not_modelled("making a buffer during a capture", _FACTORY)
    if not isinstance(group, ProcessGroupHCCL):
        problem = f"{_FACTORY}: expected an hccl process group, got {type(group).__name__}"
        raise checks.NO_GROUP.error(problem, "Pass the group itself, made with backend='hccl'.")
    if (ranks := group.size()) == 1:
        _not_modelled("a group of one rank", _FACTORY)
    sizes = {"num_max_tokens_per_rank": num_max_tokens_per_rank, "num_topk": num_topk}
    _within_limits(_FACTORY, ranks=ranks, hidden=hidden, **sizes)
    if num_experts < 1 or num_experts % ranks:
        problem = f"expected num_experts to be a multiple of {ranks} ranks, got {num_experts}"
        raise checks.MEGA_LIMITS.error(f"{_FACTORY}: {problem}")
    most = num_max_tokens_per_rank * ranks * min(num_topk, num_experts // ranks)
    if not 0 <= max_recv_token_num <= most:
        problem = f"expected max_recv_token_num from 0 to {most}, got {max_recv_token_num}"
        raise checks.MEGA_LIMITS.error(f"{_FACTORY}: {problem}")
    sizes |= {"num_experts": num_experts, "hidden": hidden}
    sizes |= {"intermediate_hidden": intermediate_hidden}
    sizes |= {"max_recv_token_num": max_recv_token_num or most}
    sizes |= {"dispatch_quant_mode": dispatch_quant_mode}
    name = group.get_hccl_comm_name(group.rank())
    link, stream = communicator(name).link, backend.stream()
    intent = Intent(_FACTORY, caller()[-LONGEST_PLACE:], sizes, {}, {})
    nothing = Parcels(np.zeros(0, [("is_poison", "?")]), np.zeros(ranks, int), "")

    def shake_hands() -> None:
        assert link
        ragged.swap(stream.scheduler, link, intent, nothing)

    stream.submit(Work(_FACTORY, shake_hands))
    stream.synchronize()
    return SymmBuffer(
        group, name, group.rank(), ranks, **sizes, dispatch_quant_out_dtype=dispatch_quant_out_dtype
    )


def _activation(name: str | None, terms: Mapping[str, float], clamp: float | None) -> Any:
    """MegaMoe's parameters."""
    if clamp is not None and (not clamp > 0 or name == "situglu"):
        _not_modelled(f"activation_clamp={clamp} with activation={name!r}")
    limit = {"swiglu_limit": clamp or 0.0}
    if name is None and not terms:
        return limit
    if name == "swigluoai" and terms.keys() == {"alpha", "beta"}:
        return limit | {"alpha": terms["alpha"], "bias": terms["beta"]}
    if name == "situglu" and terms.keys() - {"linear_beta"} == {"beta"} and min(terms.values()) > 0:
        return {"situ": True, **terms}
    _not_modelled(f"activation={name!r} with activation_params={terms}")


def _experts(bits: int, lists: Mapping[str, Tensors]) -> list[torch.Tensor]:
    """The operator's weights and tables. `lists` are each layer's weights, scales and biases."""
    names, operands = list(lists), list[torch.Tensor]()
    per_layer, needed = len(names) // 2, {16: 1, 8: 2, 4: 3}[bits]
    count = len(lists[names[0]] or ())
    for at, (name, tensors) in enumerate(lists.items()):
        if (kind := at % per_layer) >= needed:
            if tensors:
                _not_modelled(f"{name} beside weights of {bits} bits")
        elif not tensors or len(tensors) != count:
            problem = f"expected a list of {count or 'some'} tensors, got {len(tensors or ())}"
            raise checks.MEGA_WEIGHTS.error(f"{_CALL} {name}: {problem}")
        elif kind:
            columns = operands[-kind].shape[1] * (8 if bits == 4 else 1)
            if bits == 4 and kind == 1 and tensors[0].numel() > columns:
                _not_modelled(f"{name} with more than one scale for each column")
            operands.append(table(_CALL, name, tensors, False))
        else:
            operands += _matrices(name, tensors, bits)
    return operands


def _matrices(name: str, tensors: list[torch.Tensor], bits: int) -> list[torch.Tensor]:
    for at, each in enumerate(tensors):
        if each.ndim != 2:
            _not_modelled(f"{name} of shape {list(each.shape)}, only a matrix for each expert")
        if bits == 4 and (each.dtype != torch.int8 or each.shape[1] % 4):
            problem = f"expected int4 in int8, got {each.dtype} {list(each.shape)}"
            raise checks.MEGA_WEIGHTS.error(f"{_CALL} {name}: {problem}")
        if bits < 16:
            require_format(_CALL, Format.FRACTAL_NZ, {f"{name}[{at}]": each})
    return [each.view(torch.int32) for each in tensors] if bits == 4 else tensors


def _weight_bits(buffer: SymmBuffer, weights: list[torch.Tensor], *types: int | None) -> int:
    mode, sent = buffer.dispatch_quant_mode, buffer.dispatch_quant_out_dtype
    dtype = weights[0].dtype if weights else None
    if (mode, sent, *types) == (0, None, None, None) and dtype in (torch.bfloat16, None):
        if not is_a3(chip := backend.device().chip):
            _not_modelled(f"l1_weights that are not quantised on {chip.name}")
        return 16
    are_known = {*types} <= {None, _INT8} or {*types} == {_INT4}
    if mode == 2 and sent in _SENT and are_known and dtype in (torch.int8, torch.int32, None):
        return 4 if _INT4 in types else 8
    _not_modelled(
        f"l1_weights of {dtype} with weight1_type and weight2_type {types}, in a buffer with "
        f"dispatch_quant_mode={mode} and dispatch_quant_out_dtype={sent}"
    )


def _fit(buffer: SymmBuffer, x: torch.Tensor, ids: torch.Tensor, l2: list[torch.Tensor]) -> None:
    exact = {"hidden": x.shape[1], "num_experts": len(l2) * buffer.ep_world_size}
    at_most = {"num_max_tokens_per_rank": len(x), "num_topk": ids.shape[1]}
    for name, size in (exact | at_most | {"intermediate_hidden": len(l2[0])}).items():
        if size > (made := getattr(buffer, name)) or (name in exact and size != made):
            problem = f"expected what fits the buffer's {name} of {made}, got {size}"
            raise checks.MEGA_BUFFER.error(f"{_CALL}: {problem}")
    if ids.shape[1] < buffer.num_topk:
        _not_modelled(f"topk_ids with fewer columns than the buffer's {buffer.num_topk}")
    _within_limits(_CALL, intermediate_hidden=len(l2[0]))


@private.between_graphs
def mega_moe(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    l1_weights: list[torch.Tensor],
    l2_weights: list[torch.Tensor],
    sym_buffer: SymmBuffer,
    *,
    l1_weights_sf: Tensors = None,
    l2_weights_sf: Tensors = None,
    l1_bias: Tensors = None,
    l2_bias: Tensors = None,
    x_active_mask: torch.Tensor | None = None,
    weight1_type: int | None = None,
    weight2_type: int | None = None,
    activation: str | None = None,
    activation_params: Mapping[str, float] | None = None,
    activation_clamp: float | None = None,
    shared_l1_weights: Tensors = None,
    shared_l2_weights: Tensors = None,
    shared_l1_weights_sf: Tensors = None,
    shared_l2_weights_sf: Tensors = None,
    shared_expert_quant_out_dtype: Any = None,
    shared_weight1_type: int | None = None,
    shared_weight2_type: int | None = None,
    **others: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives the layer's result, and how many rows each of this rank's experts was sent."""
    if others:
        _not_modelled(", ".join(others))
    if x.dtype == torch.float16 or 0 in x.shape:
        _not_modelled(f"x as {x.dtype} {list(x.shape)}")
    if torch.is_grad_enabled() and any(t.requires_grad for t in (x, topk_weights, *l1_weights)):
        _not_modelled("gradients. Make the call under torch.no_grad()")
    if sym_buffer._is_destroyed:
        raise checks.MEGA_BUFFER.error(f"{_CALL}: expected a live buffer, got a destroyed one")
    bits = _weight_bits(sym_buffer, l1_weights, weight1_type, weight2_type)
    lists = {"l1_weights": l1_weights, "l1_weights_sf": l1_weights_sf, "l1_bias": l1_bias}
    lists |= {"l2_weights": l2_weights, "l2_weights_sf": l2_weights_sf, "l2_bias": l2_bias}
    inputs = [x, topk_ids, topk_weights, x_active_mask, *_experts(bits, lists)]
    terms = _activation(activation, activation_params or {}, activation_clamp)
    routed = bridge.made(
        _Mega,
        weight_bits=bits,
        weight_count=len(l1_weights),
        max_output_size=sym_buffer.max_recv_token_num,
        world_size=sym_buffer.ep_world_size,
        group=sym_buffer.group_name,
        **terms,
    )
    bridge.check(routed, inputs)
    _fit(sym_buffer, x, topk_ids, l2_weights)
    shared = {"shared_l1_weights": shared_l1_weights, "shared_l1_weights_sf": shared_l1_weights_sf}
    shared |= {"shared_l2_weights": shared_l2_weights, "shared_l2_weights_sf": shared_l2_weights_sf}
    if not any(shared.values()):
        out, counts = routed.launch(inputs)
        return out, counts

    types = shared_weight1_type or weight1_type, shared_weight2_type or weight2_type
    is_int8 = {*types} <= {None, _INT8} and shared_expert_quant_out_dtype in (None, *_SENT)
    if bits == 16 or not is_int8:
        _not_modelled(
            f"shared_l1_weights of types {types} with shared_expert_quant_out_dtype="
            f"{shared_expert_quant_out_dtype}, beside routed weights of {bits} bits"
        )
    weights = _experts(8, shared)
    if len(weights) != len(shared) or len(weights[2]) != len(l2_weights[0]):
        _not_modelled("shared_l1_weights other than one expert of the routed experts' size")
    choice = topk_ids.new_zeros(len(x), 1), topk_weights.new_ones(len(x), 1)
    alone = bridge.made(MegaMoe, weight_bits=8, weight_count=1, **terms)
    added, _ = bridge.launch(alone, [x, *choice, x_active_mask, *weights], aclnn=True)
    out, counts = routed.launch(inputs)
    return out.add_(added), counts
