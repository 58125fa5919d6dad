"""The calls that fill and read caches, and the merge of attention over parts of one.

A call with no rows to work on launches nothing.
"""

from types import SimpleNamespace

import torch

from sim_npu import ops
from sim_npu.errors import UnsupportedError
from sim_npu.tensor import Format
from sim_npu.torch_backend.bridge import copy_of, format_of, launch, unsupported
from sim_npu.torch_backend.overloads import define
from sim_npu.torch_backend.refusals import LIST_LENGTHS, STRIDED_INPUT


def _require_contiguous(call: str, a: SimpleNamespace, *names: str) -> None:
    for name in names:
        if not (tensor := getattr(a, name)).is_contiguous():
            raise STRIDED_INPUT.error(
                f"{call} {name}: expected a contiguous tensor, got shape {list(tensor.shape)} with "
                f"strides {list(tensor.stride())}",
                f"Pass {name}.contiguous(), or allocate a cache on its own.",
            )


def _no_rows(*tensors: torch.Tensor) -> bool:
    return all(tensor.shape[:1] == (0,) for tensor in tensors)


@define(
    "npu",
    "npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type) -> (Tensor, Tensor)",
)
def _attention_update(a: SimpleNamespace) -> tuple[torch.Tensor, torch.Tensor | None]:
    if len(a.lse) != len(a.local_out):
        raise LIST_LENGTHS.error(
            f"npu_attention_update: expected one lse for each of the {len(a.local_out)} tensors in "
            f"local_out, got {len(a.lse)}"
        )
    params = ops.AttentionUpdate(sp=len(a.lse), update_type=a.update_type)
    results = launch(params, [*a.lse, *a.local_out], aclnn=True)
    return results[0], results[1] if a.update_type else None


def _gather(a: SimpleNamespace, key: torch.Tensor, value: torch.Tensor) -> None:
    _require_contiguous("npu_gather_pa_kv_cache", a, "seq_lens")
    if _no_rows(a.block_tables) or _no_rows(key, value):
        return
    params = ops.GatherPaKvCache(
        cache_mode="pa_nz" if format_of(a.key_cache) is Format.FRACTAL_NZ else "norm",
        is_seq_lens_cumsum=a.is_seq_lens_cumsum,
    )
    inputs = [a.key_cache, a.value_cache, a.block_tables, a.seq_lens, key, value, a.seq_offset]
    launch(params, inputs, [key, value], aclnn=True)


_GATHER = (
    "(Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor seq_lens, Tensor{} key, "
    "Tensor{} value, *, Tensor? seq_offset=None, bool is_seq_lens_cumsum=False)"
)


@define("npu", f"npu_gather_pa_kv_cache{_GATHER.format('(a!)', '(b!)')} -> ()")
def _gather_in_place(a: SimpleNamespace) -> None:
    _gather(a, a.key, a.value)


@define("npu", f"npu_gather_pa_kv_cache_functional{_GATHER.format('', '')} -> (Tensor, Tensor)")
def _gather_into_copies(a: SimpleNamespace) -> tuple[torch.Tensor, torch.Tensor]:
    copies = copy_of(a.key), copy_of(a.value)
    _gather(a, *copies)
    return copies


def _scatter(a: SimpleNamespace, key_cache: torch.Tensor, value_cache: torch.Tensor) -> None:
    call = "npu_scatter_pa_kv_cache"
    unsupported(call, a, compress_lens=None, compress_seq_offsets=None, seq_lens=None)
    if a.cache_mode not in (None, "Norm", "PA_NZ"):
        raise UnsupportedError(f"{call}: only cache_mode 'Norm' and 'PA_NZ', got {a.cache_mode!r}.")
    _require_contiguous(call, a, "key", "value", "key_cache", "value_cache", "slot_mapping")
    if not _no_rows(a.key, a.value, a.slot_mapping):
        params = ops.ScatterPaKvCache(cache_mode=a.cache_mode or "norm")
        inputs = [a.key, key_cache, a.slot_mapping, a.value, value_cache]
        launch(params, inputs, [key_cache, value_cache], aclnn=True)


_SCATTER = (
    "(Tensor key, Tensor value, Tensor{} key_cache, Tensor{} value_cache, Tensor slot_mapping, *, "
    "Tensor? compress_lens=None, Tensor? compress_seq_offsets=None, Tensor? seq_lens=None, "
    "str? cache_mode='PA_NZ')"
)


@define("npu", f"npu_scatter_pa_kv_cache{_SCATTER.format('(a!)', '(b!)')} -> ()")
def _scatter_in_place(a: SimpleNamespace) -> None:
    _scatter(a, a.key_cache, a.value_cache)


@define("npu", f"npu_scatter_pa_kv_cache_functional{_SCATTER.format('', '')} -> (Tensor, Tensor)")
def _scatter_into_copies(a: SimpleNamespace) -> tuple[torch.Tensor, torch.Tensor]:
    copies = copy_of(a.key_cache), copy_of(a.value_cache)
    _scatter(a, *copies)
    return copies


def _update(a: SimpleNamespace, var: torch.Tensor) -> torch.Tensor:
    if a.indices.numel() or a.updates.numel():
        launch(ops.ScatterNdUpdate(), [var, a.indices, a.updates], [var], aclnn=True)
    return var


@define(
    "npu", "npu_scatter_nd_update_(Tensor(a!) self, Tensor indices, Tensor updates) -> Tensor(a!)"
)
def _update_in_place(a: SimpleNamespace) -> torch.Tensor:
    return _update(a, a.self)


@define("npu", "npu_scatter_nd_update(Tensor self, Tensor indices, Tensor updates) -> Tensor")
def _update_a_copy(a: SimpleNamespace) -> torch.Tensor:
    return _update(a, copy_of(a.self))
