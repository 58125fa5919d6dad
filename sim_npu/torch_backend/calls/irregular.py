"""What some real wrappers do before they launch, which only PyTorch's side can see.

Two keep something from their first call for the life of the process, and then use it whatever
they are given. Here it lasts as long as the installed `Device`.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from sim_npu.ops.attention.shared_key.schedule import IGNORED
from sim_npu.tensor import Format
from sim_npu.torch_backend import backend
from sim_npu.torch_backend.calls import linear_attention
from sim_npu.torch_backend.calls.modes import in_earnest
from sim_npu.torch_backend.calls.pooling import check_pooling
from sim_npu.torch_backend.calls.refusals import SECOND_RANGE, SECOND_TABLE
from sim_npu.torch_backend.calls.wrapping import (
    check_strides,
    require_contiguous,
    require_elements,
    require_format,
    warn,
)
from sim_npu.torch_backend.tensors import memory


class _FirstCalls(backend.State):
    def __init__(self) -> None:
        self.kept: dict[str, Any] = {}


@in_earnest
def check_table(call: str, a: SimpleNamespace) -> None:
    if memory.on_npu(a.cos_sin_cache):
        table = memory.alias(a.cos_sin_cache)
        first = backend.state(_FirstCalls).kept.setdefault(call, table)
        if not (first.is_set_to(table) or torch.equal(first, table)):
            problem = "expected the table of the first call, got another"
            warn(SECOND_TABLE, f"{call} cos_sin_cache: {problem}")


@in_earnest
def _check_range(call: str, a: SimpleNamespace) -> None:
    if a.active_expert_range or a.expert_num <= 0:  # The gate refuses the last.
        return
    if (first := backend.state(_FirstCalls).kept.setdefault(call, a.expert_num)) != a.expert_num:
        problem = (
            f"expected {first}, got {a.expert_num}. Without active_expert_range, the device keeps "
            f"the range [0, {first}) of the first such call"
        )
        warn(SECOND_RANGE, f"{call} expert_num: {problem}")


def _all_nd(call: str, a: SimpleNamespace) -> None:
    require_format(call, Format.ND, vars(a))


def _bare_addresses(call: str, a: SimpleNamespace) -> None:
    check_strides(call, vars(a))


def _has_rows(call: str, a: SimpleNamespace) -> None:
    require_elements(call, a, "x")


def _none_empty(call: str, a: SimpleNamespace) -> None:
    for name, value in vars(a).items():
        if memory.on_npu(value) and name not in IGNORED:
            require_elements(call, a, name)


def _contiguous_replicas(call: str, a: SimpleNamespace) -> None:
    require_contiguous(call, a, "expert_replica_routing_table")


def _nz_weights(call: str, a: SimpleNamespace) -> None:
    names = "weight_dq", "weight_uq_qr", "weight_dkv_kr"
    require_format(call, Format.FRACTAL_NZ, {name: vars(a)[name] for name in names})


CHECKS: dict[str, Callable[[str, SimpleNamespace], None]] = {
    "npu_moe_init_routing_v2": _check_range,
    "moe_gating_top_k_hash": _contiguous_replicas,
    "npu_hc_pre_v2": _has_rows,
    "npu_hc_post": _has_rows,
    "npu_rms_norm_cast": _has_rows,
    "npu_rms_norm_dynamic_quant": _has_rows,
    "npu_sparse_attn_sharedkv": _none_empty,
    "npu_kv_rmsnorm_rope_cache": _all_nd,
    "compressor": check_pooling,
    "key_pool": check_pooling,
    "npu_dynamic_quant": _all_nd,
    "npu_interleave_rope": _all_nd,
    "npu_mla_prolog_v2": _nz_weights,
    "npu_mla_prolog_v3": _nz_weights,
    "mla_prolog": _nz_weights,
    "batch_matmul_transpose": _bare_addresses,
    "bgmv_shrink": _bare_addresses,
    "bgmv_expand": _bare_addresses,
    "sgmv_shrink": _bare_addresses,
    "sgmv_expand": _bare_addresses,
    **linear_attention.CHECKS,
}
"""For calls that are bound from an operator's declaration: what comes before the launch."""

ZEROING = (
    *("npu_moe_init_routing_v2", "npu_moe_init_routing_custom"),
    *("npu_moe_token_permute", "npu_moe_token_unpermute"),
)
"""Those of them for which `bridge.zeros` takes the place of `bridge.launch`."""


def _with_rope(results: list[torch.Tensor]) -> list[torch.Tensor]:
    """A query's RoPE part keeps its dtype and axes when it has no channels. Clients join them."""
    query, rope, *others = results
    return [query, rope if rope.ndim > 1 else query.new_empty(*query.shape[:-1], 0), *others]


def _bfloat16_scores(results: list[torch.Tensor]) -> list[torch.Tensor]:
    """They have that dtype even if there are none."""
    indices, scores = results
    return [indices, scores if scores.ndim > 1 else scores.new_empty(0, dtype=torch.bfloat16)]


RESULTS: dict[str, Callable[[list[torch.Tensor]], list[torch.Tensor]]] = {
    "npu_mla_prolog_v3": _with_rope,
    "mla_prolog": _with_rope,
    "npu_quant_lightning_indexer_v2": _bfloat16_scores,
}
"""And what becomes of their results."""
