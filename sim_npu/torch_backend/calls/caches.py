"""The calls that fill and read caches, and the merge of attention over parts of one.

A call with no rows to work on launches nothing.
"""

from types import SimpleNamespace
from typing import Any

import torch

from sim_npu import ops
from sim_npu.errors import UnsupportedError
from sim_npu.ops.cache.prolog_calls import ARGUMENTS as PROLOG
from sim_npu.tensor import Format
from sim_npu.torch_backend.calls.bridge import copy_of, format_of, launch, made, unsupported
from sim_npu.torch_backend.calls.overloads import Implementation, define
from sim_npu.torch_backend.calls.refusals import LIST_LENGTHS
from sim_npu.torch_backend.calls.wrapping import require_contiguous, require_format
from sim_npu.torch_backend.tensors.memory import is_spaced


def _no_rows(*tensors: torch.Tensor) -> bool:
    return all(tensor.shape[:1] == (0,) for tensor in tensors)


@define(
    "npu",
    "npu_attention_update(Tensor[] lse, Tensor[] local_out, int update_type) -> (Tensor, Tensor)",
)
def _attention_update(a: SimpleNamespace) -> tuple[torch.Tensor, torch.Tensor | None]:
    """AttentionUpdate: merges 1 to 16 partial results."""
    if len(a.lse) != len(a.local_out):
        raise LIST_LENGTHS.error(
            f"npu_attention_update: expected one lse for each of the {len(a.local_out)} tensors in "
            f"local_out, got {len(a.lse)}"
        )
    parts = {
        f"{name}[{at}]": x for name in ("lse", "local_out") for at, x in enumerate(vars(a)[name])
    }
    require_format("npu_attention_update", Format.ND, parts)
    params = made(ops.AttentionUpdate, sp=len(a.lse), update_type=a.update_type)
    results = launch(params, [*a.lse, *a.local_out], aclnn=True)
    return results[0], results[1] if a.update_type else None


def _writes(name: str, arguments: str, written: tuple[str, str]) -> Any:
    """Defines a call that writes to some of its arguments, and its form that returns copies."""

    def decorate(function: Implementation) -> None:
        def on_copies(a: SimpleNamespace) -> Any:
            copies = {each: copy_of(vars(a)[each]) for each in written}
            function(SimpleNamespace(**vars(a) | copies))
            return tuple(copies.values())

        define("npu", f"{name}({arguments.format('(a!)', '(b!)')}) -> ()")(function)
        functional = f"{name}_functional({arguments.format('', '')}) -> (Tensor, Tensor)"
        define("npu", functional, does=f"`{name}` on copies, which it returns.")(on_copies)

    return decorate


@_writes(
    "npu_gather_pa_kv_cache",
    "Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor seq_lens, Tensor{} key, "
    "Tensor{} value, *, Tensor? seq_offset=None, bool is_seq_lens_cumsum=False",
    ("key", "value"),
)
def _gather(a: SimpleNamespace) -> None:
    """Gathers sequences from paged caches."""
    require_contiguous("npu_gather_pa_kv_cache", a, "seq_lens")
    if _no_rows(a.block_tables) or _no_rows(a.key, a.value):
        return
    mode = "pa_nz" if format_of(a.key_cache) is Format.FRACTAL_NZ else "norm"
    params = made(ops.GatherPaKvCache, cache_mode=mode, is_seq_lens_cumsum=a.is_seq_lens_cumsum)
    inputs = [a.key_cache, a.value_cache, a.block_tables, a.seq_lens, a.key, a.value, a.seq_offset]
    launch(params, inputs, [a.key, a.value], aclnn=True)


@_writes(
    "npu_scatter_pa_kv_cache",
    "Tensor key, Tensor value, Tensor{} key_cache, Tensor{} value_cache, Tensor slot_mapping, *, "
    "Tensor? compress_lens=None, Tensor? compress_seq_offsets=None, Tensor? seq_lens=None, "
    "str? cache_mode='PA_NZ'",
    ("key_cache", "value_cache"),
)
def _scatter(a: SimpleNamespace) -> None:
    """Writes keys and values to their slots."""
    call = "npu_scatter_pa_kv_cache"
    unsupported(call, a, compress_lens=None, compress_seq_offsets=None, seq_lens=None)
    _write_slots(call, a)


@define(
    "_C_ascend",
    "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, "
    "Tensor(b!) value_cache, Tensor slot_mapping, *, str cache_mode='Norm', "
    "str scatter_mode='None') -> ()",
)
def _forked_scatter(a: SimpleNamespace) -> None:
    """vLLM-Ascend's version of ScatterPaKvCache, whose caches may have their heads first."""
    call, mode = "npu_scatter_pa_kv_cache", a.scatter_mode
    if mode not in ("None", "NHSD"):
        raise UnsupportedError(f"{call}: only scatter_mode 'None' and 'NHSD', got {mode!r}.")
    _write_slots(call, a, scatter_mode=mode)


def _write_slots(call: str, a: SimpleNamespace, **options: str) -> None:
    if a.cache_mode not in (None, "Norm", "PA_NZ"):
        raise UnsupportedError(f"{call}: only cache_mode 'Norm' and 'PA_NZ', got {a.cache_mode!r}.")
    caches = (name for name in ("key_cache", "value_cache") if not is_spaced(vars(a)[name]))
    require_contiguous(call, a, "key", "value", *caches, "slot_mapping")
    if not _no_rows(a.key, a.value, a.slot_mapping):
        inputs = [a.key, a.key_cache, a.slot_mapping, a.value, a.value_cache]
        params = made(ops.ScatterPaKvCache, cache_mode=a.cache_mode or "norm", **options)
        launch(params, inputs, [a.key_cache, a.value_cache], aclnn=True)


@define(
    "npu", f"npu_mla_prolog_v3_functional({PROLOG.format('', '')}) -> ({', '.join(['Tensor'] * 7)})"
)
def _prolog_on_copies(a: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    """MlaPrologV3 on copies of the caches, which it returns too."""
    copies = {name: copy_of(vars(a)[name]) for name in ("kv_cache", "kr_cache")}
    given = {name: vars(a)[name] for name in a.given} | copies
    return *torch.ops.npu.npu_mla_prolog_v3(**given), *copies.values()


def _update(a: SimpleNamespace, var: torch.Tensor) -> torch.Tensor:
    require_format("npu_scatter_nd_update", Format.ND, vars(a))
    if a.indices.numel() or a.updates.numel():
        launch(made(ops.ScatterNdUpdate), [var, a.indices, a.updates], [var], aclnn=True)
    return var


_UPDATE = "npu_scatter_nd_update{0}(Tensor{1} input, Tensor indices, Tensor updates) -> Tensor{1}"
define("npu", _UPDATE.format("_", "(a!)"), does="ScatterNdUpdate in place.")(
    lambda a: _update(a, a.input)
)
define("npu", _UPDATE.format("", ""), does="ScatterNdUpdate on a copy.")(
    lambda a: _update(a, copy_of(a.input))
)
