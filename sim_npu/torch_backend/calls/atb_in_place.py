"""The `_npu_*` wrappers of ATB's operations, which write to tensors that they are given."""

from collections.abc import Callable
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

import torch

from sim_npu import ops
from sim_npu.errors import LaunchError
from sim_npu.gate.gate import COUNT
from sim_npu.ops.rope.by_position import RotaryEmbedding
from sim_npu.tensor import Format
from sim_npu.torch_backend.calls import irregular
from sim_npu.torch_backend.calls.bridge import copy_of, is_nz, launch, made, tag
from sim_npu.torch_backend.calls.modes import note_written
from sim_npu.torch_backend.calls.overloads import define
from sim_npu.torch_backend.calls.wrapping import (
    check_strides,
    contiguous_output,
    on_host,
    workspace,
)
from sim_npu.torch_backend.tensors import memory


def _wraps(operation: str, schema: str, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Defines a call, whose function gets its name too.

    A refusal starts with the few words that the real call gives, and goes on with the reason.
    """
    call = schema.partition("(")[0]

    def reported(function: Callable[..., Any], a: SimpleNamespace) -> Any:
        try:
            return function(call, a)
        except LaunchError as error:
            if error.phase == "runtime":
                raise
            step = "execute" if error.phase == "execute" else "setup"
            message = f"{operation}Operation {step} failed! {error.message}"
            raise LaunchError(message, error.status, error.phase, error.rule) from None

    return lambda f: define("atb", schema, **options)(wraps(f)(partial(reported, f)))


def _as_nd(rows: torch.Tensor) -> torch.Tensor:
    return tag(copy_of(rows), Format.ND) if is_nz(rows) else rows


def _by_head(tensor: torch.Tensor, heads: int, rank: int = 3) -> torch.Tensor:
    """Splits the last axis of a tensor that has its heads and their width in one.

    One that the heads do not divide counts as one head, which the operator then refuses.
    """
    if tensor.ndim != rank - 1:
        return tensor
    heads = heads if heads > 0 and tensor.shape[-1] % heads == 0 else 1
    return tensor.unflatten(-1, (heads, tensor.shape[-1] // heads))


def _heads(a: SimpleNamespace) -> dict[str, Any]:
    return {"head_num": a.num_heads, "kv_head_num": a.num_kv_heads, "qk_scale": a.scale_value}


@_wraps(
    "ReshapeAndCache",
    "_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, "
    "Tensor(b!) value_cache, Tensor slot_indices) -> ()",
)
def _reshape_and_cache(call: str, a: SimpleNamespace) -> None:
    """ReshapeAndCache: writes keys and values to their slots."""
    caches = [contiguous_output(call, a, name) for name in ("key_cache", "value_cache")]
    layout = "k_cache_v_cache_nz" if all(map(is_nz, caches)) else "k_cache_v_cache"
    params = made(ops.ReshapeAndCache, kv_cache_cfg=layout)
    launch(params, [_as_nd(a.key), _as_nd(a.value), *caches, a.slot_indices], caches)


@_wraps(
    "ReshapeAndCache",
    "_npu_reshape_and_cache_siso(Tensor key, Tensor(a!) key_cache, Tensor slot_indices) -> ()",
)
def _reshape_and_cache_siso(call: str, a: SimpleNamespace) -> None:
    """ReshapeAndCache for keys alone."""
    cache = contiguous_output(call, a, "key_cache")
    params = made(ops.ReshapeAndCache, kv_cache_cfg="k_cache_v_bypass")
    launch(params, [_as_nd(a.key), cache, a.slot_indices], [cache])


@_wraps(
    "PagedAttention",
    "_npu_paged_attention_mla(Tensor query, Tensor key_cache, int num_kv_heads, int num_heads, "
    "float scale_value, Tensor block_table, Tensor context_lens, int mla_vheadsize, "
    "Tensor(a!) out) -> ()",
)
def _paged_attention_mla(call: str, a: SimpleNamespace) -> None:
    """PagedAttention: MLA decode on one fused cache."""
    params = made(ops.PagedAttention, **_heads(a), mla_v_head_size=a.mla_vheadsize)
    inputs = [a.query, a.key_cache, a.block_table, on_host(call, a, "context_lens")]
    if not a.mla_vheadsize:
        problem = "got 0, with which the operation expects a value cache too"
        fix = "Pass the width of the latent, such as 512."
        raise COUNT.error(f"{call} mla_vheadsize: {problem}", fix, phase="setup")
    launch(params, inputs, [contiguous_output(call, a, "out")])


@_wraps(
    "SelfAttention",
    "_npu_flash_attention(Tensor query, Tensor key, Tensor value, Tensor mask, Tensor seq_len, "
    "float scale_value, int num_heads, int num_kv_heads, Tensor(a!) out) -> ()",
)
def _flash_attention(call: str, a: SimpleNamespace) -> None:
    """SelfAttention: prefill with a mask."""
    params = made(ops.SelfAttention, **_heads(a), calc_type="pa_encoder", mask_type="norm")
    inputs = [a.query, a.key, a.value, a.mask, on_host(call, a, "seq_len")]
    launch(params, inputs, [contiguous_output(call, a, "out")])


@_wraps(
    "SelfAttention",
    "_npu_flash_attention_unpad(Tensor query, Tensor key, Tensor value, Tensor seq_len, "
    "float scale_value, int num_heads, int num_kv_heads, Tensor(a!) out) -> ()",
)
def _flash_attention_unpad(call: str, a: SimpleNamespace) -> None:
    """SelfAttention: prefill without a mask."""
    params = made(ops.SelfAttention, **_heads(a), calc_type="pa_encoder")
    keys = (_by_head(x, a.num_kv_heads or a.num_heads) for x in (a.key, a.value))
    inputs = [_by_head(a.query, a.num_heads), *keys, on_host(call, a, "seq_len")]
    launch(params, inputs, [_by_head(contiguous_output(call, a, "out"), a.num_heads)])
    note_written(a.out)


@_wraps(
    "SelfAttention",
    "_npu_flash_attention_qlens(Tensor query, Tensor key_cache, Tensor value_cache, "
    "Tensor block_table, Tensor mask, Tensor seq_len, Tensor context_lens, int num_kv_heads, "
    "int num_heads, float scale_value, Tensor(a!) out) -> ()",
)
def _flash_attention_qlens(call: str, a: SimpleNamespace) -> None:
    """SelfAttention: causal prefill over a paged cache, after any cached prefix."""
    mode = {"calc_type": "prefix_encoder", "mask_type": "norm_compress"}
    params = made(ops.SelfAttention, **_heads(a), **mode)
    caches = (_by_head(x, a.num_kv_heads or a.num_heads, 4) for x in (a.key_cache, a.value_cache))
    lengths = (on_host(call, a, name) for name in ("seq_len", "context_lens"))
    inputs = [_by_head(a.query, a.num_heads), *caches, a.block_table, a.mask, *lengths]
    launch(params, inputs, [_by_head(contiguous_output(call, a, "out"), a.num_heads)])
    note_written(a.out)


_PAGED = (
    "Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads, int num_heads, "
    "float scale_value, Tensor block_table, Tensor context_lens, Tensor{} out"
)


def _paged_launch(a: SimpleNamespace) -> tuple[ops.PagedAttention, list[Any]]:
    call = "_npu_paged_attention"
    caches = {"key_cache": a.key_cache, "value_cache": a.value_cache}
    check_strides(call, {name: x for name, x in caches.items() if not memory.is_spaced(x)})
    inputs = [a.query, a.key_cache, a.value_cache, a.block_table, on_host(call, a, "context_lens")]
    return made(ops.PagedAttention, **_heads(a)), inputs


@_wraps(
    "PagedAttention",
    f"_npu_paged_attention({_PAGED.format('(a!)')}, *, Tensor? workspace=None) -> ()",
    updatable=lambda a: True,
)
def _paged_attention(call: str, a: SimpleNamespace) -> None:
    """PagedAttention: MHA and GQA decode."""
    launch(*_paged_launch(a), [contiguous_output(call, a, "out")])


@_wraps("PagedAttention", f"_npu_paged_attention_get_workspace({_PAGED.format('')}) -> Tensor")
def _paged_attention_workspace(_: str, a: SimpleNamespace) -> torch.Tensor:
    """A workspace for `_npu_paged_attention`."""
    return workspace(*_paged_launch(a))


@_wraps(
    "Rope",
    "_npu_rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size, "
    "Tensor cos_sin_cache, bool is_neox_style) -> ()",
)
def _rotary_embedding(call: str, a: SimpleNamespace) -> None:
    """Rotates queries and keys in place, by position."""
    irregular.check_table(call, a)
    params = made(RotaryEmbedding, head_size=a.head_size, is_neox_style=a.is_neox_style)
    rotated = [contiguous_output(call, a, name) for name in ("query", "key")]
    launch(params, [*rotated, a.positions.flatten(), a.cos_sin_cache], rotated)
