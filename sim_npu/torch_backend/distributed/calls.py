"""The calls that compute and communicate. They run on the current stream."""

import re
from types import SimpleNamespace
from typing import Any

import torch

from sim_npu.errors import UnsupportedError
from sim_npu.ops.collective.experts import MoeDistributeCombine, MoeDistributeDispatch
from sim_npu.ops.collective.matmul import MatmulAllReduce, MatmulReduceScatter
from sim_npu.ops.define.torch_call import numbered_dtype
from sim_npu.torch_backend.calls import bridge
from sim_npu.torch_backend.calls.bridge import made
from sim_npu.torch_backend.calls.modes import mode
from sim_npu.torch_backend.calls.overloads import define
from sim_npu.torch_backend.distributed import checks
from sim_npu.torch_backend.distributed.communicator import Communicator
from sim_npu.torch_backend.distributed.hccl import communicator
from sim_npu.torch_backend.distributed.moves import Reduction

_SUM = Reduction("SUM")
_QUANTISING = (
    "Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? dequant_scale=None, "
    "Tensor? pertoken_scale=None, Tensor? comm_quant_scale_1=None, "
    "Tensor? comm_quant_scale_2=None, int antiquant_group_size=0, int comm_turn=0, "
    "int[]? group_sizes=None, int? y_dtype=None, int? x1_dtype=None, int? x2_dtype=None, "
    "int? dequant_scale_dtype=None, int? pertoken_scale_dtype=None, int comm_quant_mode=0"
)
_RARE = (
    "Tensor? elastic_info=None, Tensor? performance_info=None, int zero_expert_num=0, "
    "int copy_expert_num=0, int const_expert_num=0"
)
_RARE_DISPATCH = f"{_RARE}, int? y_dtype=None, int? x_dtype=None, int? scales_dtype=None"
_RARE_COMBINE = (
    f"{_RARE}, Tensor? ori_x=None, Tensor? const_expert_alpha_1=None, "
    "Tensor? const_expert_alpha_2=None, Tensor? const_expert_v=None"
)
"""Each of these lists keywords that are modelled only at their defaults."""


def _only_defaults(call: str, a: SimpleNamespace, keywords: str) -> None:
    defaults = {
        name: 0 if text == "0" else None for name, text in re.findall(r"(\w+)=(\w+)", keywords)
    }
    bridge.unsupported(call, a, **{name: defaults[name] for name in defaults if name in a.given})


def group_named(
    call: str, name: str, size: int | None = None, rank: int | None = None
) -> Communicator:
    comm = communicator(name)
    if size not in (None, comm.size) or rank not in (None, comm.rank):
        got = f"a size of {size}" + ("" if rank is None else f" and the rank {rank}")
        raise checks.OTHER_GROUP.error(
            f"{call}: this is rank {comm.rank} of {comm.size}, got {got}"
        )
    return comm


def _left(call: str, x: torch.Tensor) -> torch.Tensor:
    if x.ndim > 1 and x.mT.is_contiguous() and not x.is_contiguous():
        raise checks.FUSED_OPERAND.error(f"{call}: the left operand is transposed")
    return x


def _own_sums(call: str, comm: Communicator, whole: torch.Tensor) -> torch.Tensor:
    own = whole.new_empty(len(whole) // comm.size, *whole.shape[1:])
    if mode().has_data:
        comm.reduce(call, _SUM, comm.parts(whole), own, count=own.numel()).wait()
    return own


@define(
    "npu",
    "npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op='sum', "
    f"Tensor? bias=None, Tensor? x3=None, {_QUANTISING}, str? comm_mode=None) -> Tensor",
)
def _mm_all_reduce(a: SimpleNamespace) -> torch.Tensor:
    """MatmulAllReduce: a product, summed over a group."""
    call = "npu_mm_all_reduce_base"
    _only_defaults(call, a, _QUANTISING)
    comm = group_named(call, a.hcom)
    params = made(MatmulAllReduce, world_size=comm.size, reduce_op=a.reduce_op)
    (y,) = bridge.launch(params, [_left(call, a.x1), a.x2, a.bias, a.x3], aclnn=True)
    if mode().has_data:
        comm.all_reduce(call, _SUM, y).wait()
    return y


@define(
    "npu",
    "npu_mm_reduce_scatter_base(Tensor input, Tensor x2, str hcom, int world_size, *, "
    "str reduce_op='sum', Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, "
    "int comm_turn=0, int? output_dtype=None, str? comm_mode=None) -> Tensor",
)
def _mm_reduce_scatter(a: SimpleNamespace) -> torch.Tensor:
    """MatmulReduceScatter: a product, summed and shared out by rows."""
    call, int8 = "npu_mm_reduce_scatter_base", a.input.dtype == torch.int8
    bridge.unsupported(
        call, a, comm_turn=0, **({} if int8 else {"x1_scale": None, "x2_scale": None})
    )
    comm = group_named(call, a.hcom, a.world_size)
    is_readable = mode().has_data and not torch.npu.is_current_stream_capturing()
    if a.bias is not None and is_readable and a.bias.any():
        raise checks.FUSED_OPERAND.error(f"{call}: the bias is not zero")
    options: dict[str, Any] = {"reduce_op": a.reduce_op, "comm_mode": a.comm_mode or "ai_cpu"}
    if int8 and a.output_dtype is not None:
        options["output_dtype"] = numbered_dtype(call, a, "output_dtype")
    params = made(MatmulReduceScatter, world_size=comm.size, int8=int8, **options)
    inputs = [_left(call, a.input), a.x2, *[a.x1_scale, a.x2_scale] * int8]
    return _own_sums(call, comm, *bridge.launch(params, inputs, aclnn=True))


class _Exchange:
    """What dispatch and combine share: the group, and gathering every rank's tokens."""

    def __init__(self, call: str, a: SimpleNamespace, rare: str) -> None:
        bridge.unsupported(call, a, tp_rank_id=0, expert_shard_type=0, shared_expert_rank_num=0)
        _only_defaults(call, a, rare)
        if a.tp_world_size > 1:
            raise UnsupportedError(f"{call}: the stand-in does not model tp_world_size above 1.")
        self.call, self.tokens = call, a.expert_ids.shape[0] if a.expert_ids.ndim else 1
        self.comm = comm = group_named(call, a.group_ep, a.ep_world_size, a.ep_rank_id)
        self.most: int
        self.most, spare = divmod(a.global_bs, comm.size) if a.global_bs else (self.tokens, 0)
        if spare or self.most < self.tokens:
            problem = f"got {a.global_bs} for {self.tokens} tokens on one of {comm.size} ranks"
            raise checks.GLOBAL_BATCH.error(f"{call} global_bs: {problem}")
        self.terms = {"global_bs": a.global_bs, "moe_expert_num": a.moe_expert_num}
        self.terms["tokens, or pass global_bs"] = self.most
        self.params = {name: vars(a)[name] for name in ("ep_world_size", "ep_rank_id")}
        self.params |= {"moe_expert_num": a.moe_expert_num, "buffer_bytes": comm.buffer_bytes}
        self.params["comm_alg"] = a.comm_alg or ""
        self.mask = a.x_active_mask
        if self.mask is None:
            self.mask = a.expert_ids.new_ones(self.tokens, dtype=torch.bool)

    def launch(self, params: Any, inputs: list[Any], gathered: slice) -> list[torch.Tensor]:
        """Launches once the gate has seen the descriptors, and the tokens have been gathered."""
        own = [self._padded(x) for x in inputs[gathered]]
        inputs[gathered] = [x.new_empty(self.comm.size * len(x), *x.shape[1:]) for x in own]
        bridge.check(params, inputs)
        for part, whole in zip(own, inputs[gathered], strict=True) if mode().has_data else ():
            sends, receives = self.comm.to_all(part), self.comm.parts(whole)
            self.comm.exchange(self.call, sends, receives, **self.terms, count=part.numel()).wait()
        return bridge.launch(params, inputs, aclnn=True)

    def _padded(self, x: torch.Tensor) -> torch.Tensor:
        x = torch.atleast_1d(x).contiguous()
        spare = self.most - self.tokens
        return torch.cat([x, x.new_zeros(spare, *x.shape[1:])]) if spare else x


def _dispatch(a: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    """MoeDistributeDispatch: sends each token to its experts' ranks."""
    exchange = _Exchange("npu_moe_distribute_dispatch", a, _RARE_DISPATCH)
    params = made(
        MoeDistributeDispatch,
        **exchange.params,
        quant_mode=a.quant_mode,
        expert_token_nums_type=a.expert_token_nums_type,
    )
    results = exchange.launch(params, [a.x, a.expert_ids, exchange.mask, a.scales], slice(3))
    return *results, results[4].new_empty(1), torch.empty_like(results[1])


def _combine(a: SimpleNamespace) -> torch.Tensor:
    """MoeDistributeCombine: brings the experts' results back and sums them."""
    exchange = _Exchange(call := "npu_moe_distribute_combine", a, _RARE_COMBINE)
    bridge.unsupported(call, a, comm_quant_mode=0)
    assist = a.expand_idx if a.assist_info_for_combine is None else a.assist_info_for_combine
    inputs = [a.expand_x, assist, a.expert_scales, a.expert_ids, exchange.mask]
    sums = exchange.launch(made(MoeDistributeCombine, **exchange.params), inputs, slice(2, 5))
    out = _own_sums(call, exchange.comm, *sums)[: exchange.tokens]
    if a.shared_expert_x is not None:
        out = out + a.shared_expert_x.reshape(out.shape)
    if a.x_active_mask is not None:  # The row of a masked token is undefined.
        out = out.where(a.x_active_mask.reshape(exchange.tokens, -1).any(1, True), torch.nan)
    return out.to(a.expand_x.dtype)


_GROUP = "str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num, *"
_COMMON = (
    "Tensor? x_active_mask=None, str group_tp='', int tp_world_size=0, "
    "int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1, "
    "int shared_expert_rank_num=0, int global_bs=0"
)
_VERSIONS = (("_v2", "assist_info_for_combine", ", str comm_alg='', {}"), ("", "expand_idx", ""))
define(
    "npu",
    *(
        f"npu_moe_distribute_dispatch{version}(Tensor x, Tensor expert_ids, {_GROUP}, "
        "Tensor? scales=None, Tensor? expert_scales=None, int quant_mode=0, "
        f"int expert_token_nums_type=1, {_COMMON}{tail.format(_RARE_DISPATCH)}) "
        f"-> ({', '.join(['Tensor'] * 7)})"
        for version, _, tail in _VERSIONS
    ),
)(_dispatch)
define(
    "npu",
    *(
        f"npu_moe_distribute_combine{version}(Tensor expand_x, Tensor expert_ids, Tensor {assist}, "
        f"Tensor ep_send_counts, Tensor expert_scales, {_GROUP}, Tensor? tp_send_counts=None, "
        "Tensor? expand_scales=None, Tensor? shared_expert_x=None, int comm_quant_mode=0, "
        f"{_COMMON}{tail.format(_RARE_COMBINE)}) -> Tensor"
        for version, assist, tail in _VERSIONS
    ),
)(_combine)
