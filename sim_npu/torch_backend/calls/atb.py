"""The wrappers of ATB's operations, in `torch.ops.atb`. Callers rely on the argument names."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from sim_npu import ops
from sim_npu.torch_backend.calls.bridge import fresh_like, is_nz, launch, made
from sim_npu.torch_backend.calls.modes import mode
from sim_npu.torch_backend.calls.overloads import define
from sim_npu.torch_backend.calls.refusals import (
    DEVICE_LENGTHS,
    IGNORED_RESULT,
    NO_STARTS,
    NZ_OUTPUTS,
    RING_LSE,
)
from sim_npu.torch_backend.calls.wrapping import (
    check_workspace,
    choice,
    destination,
    on_host,
    warn,
    workspace,
)
from sim_npu.torch_backend.tensors.memory import on_npu
from sim_npu.verdict.callers import caller

_MLA = "npu_multi_head_latent_attention"
_CACHE_MODES = {"krope_ctkv": 1, "int8_nzcache": 2, "nzcache": 3}


def _empty(like: torch.Tensor, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=like.dtype, device="npu")


def _launch_into(call: str, params: ops.Operator, inputs: list[Any], **outputs: Any) -> Any:
    """Returns the outputs that were given, even if they were strided, and new ones for the rest."""
    written = launch(params, inputs, [destination(call, *each) for each in outputs.items()])
    return tuple(new if x is None else x for x, new in zip(outputs.values(), written, strict=False))


def _mla_schemas(name: str, *overloads: tuple[str, str, str, str]) -> Iterator[str]:
    """Schemas from each overload's name, further positional arguments, keywords and results.

    The dispatcher turns a tensor into a list before a call can see where the tensor was. So each
    overload has a twin, tried first, that takes `context_lens` as a tensor.
    """
    for twin, lengths in (("tensor_lens", "Tensor"), ("", "SymInt[]")):
        for overload, positional, keywords, results in overloads:
            suffix = "_".join(filter(None, (overload, twin)))
            yield (
                f"{name}{'.' if suffix else ''}{suffix}(Tensor q_nope, Tensor q_rope, Tensor ctkv, "
                f"Tensor k_rope, Tensor block_tables, {lengths} context_lens, int q_headnum, "
                f"float qk_scale, int kv_headnum{positional}, *, Tensor? mask=None, "
                "SymInt[]? qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None, "
                f"str? mask_type=None, str? calc_type=None, str? cache_mode=None{keywords}) "
                f"-> {results}"
            )


def _mla_launch(a: SimpleNamespace) -> tuple[ops.MultiLatentAttention, list[Any]]:
    calc_types = {"calc_type_undefined": 0, "calc_type_spec": 1, "calc_type_ring": 2}
    params = made(
        ops.MultiLatentAttention,
        head_num=a.q_headnum,
        qk_scale=a.qk_scale,
        kv_head_num=a.kv_headnum,
        mask_type=choice(_MLA, a, "mask_type", undefined=0, mask_type_spec=1, mask_type_free=2),
        calc_type=choice(_MLA, a, "calc_type", **calc_types),
        cache_mode=choice(_MLA, a, "cache_mode", **_CACHE_MODES),
    )
    if on_npu(lengths := a.context_lens):
        warn(DEVICE_LENGTHS, f"{_MLA} context_lens at {caller()}: is on the device")
        lengths = lengths.cpu()
    if isinstance(lengths, torch.Tensor) and not lengths.is_floating_point():
        lengths = lengths.to(torch.int32, copy=True)  # A list is a copy, of any integer type.
    inputs = [a.q_nope, a.q_rope, a.ctkv, a.k_rope, a.block_tables, lengths]
    if params.mask_type:
        inputs.append(a.mask)
    if a.calc_type == "calc_type_spec":
        inputs.append(a.qseqlen)
    if a.cache_mode == "int8_nzcache":
        inputs += [a.qk_descale, a.pv_descale]
    return params, inputs


@define(
    "atb",
    *_mla_schemas(
        _MLA,
        ("", "", "", "Tensor"),
        ("out", "", ", Tensor(a!) output", "Tensor(a!)"),
        ("lse", ", bool return_lse", ", Tensor? workspace=None", "(Tensor, Tensor)"),
        (
            "lse_out",
            ", bool return_lse",
            ", Tensor? workspace=None, Tensor(a!) output, Tensor(b!) lse",
            "(Tensor(a!), Tensor(b!))",
        ),
    ),
    updatable=lambda a: a.output is not None,
)
def _multi_head_latent_attention(a: SimpleNamespace) -> Any:
    """MultiLatentAttention: paged decode, with drafts, on ND, NZ and int8 caches."""
    params, inputs = _mla_launch(a)
    if a.calc_type == "calc_type_ring" and a.return_lse is None and mode().has_data:
        raise RING_LSE.error(f"{_MLA}: calc_type_ring has two results, got an overload with one")
    check_workspace(_MLA, a.workspace, params, inputs)
    output = _empty(a.q_rope, *a.q_nope.shape) if a.output is None else a.output
    outputs, lse = [destination(_MLA, "output", output)], a.lse
    if a.calc_type == "calc_type_ring":
        lse = _empty(a.q_rope, *a.q_nope.shape[:-1], 1) if lse is None else lse
        outputs.append(destination(_MLA, "lse", lse))
    launch(params, inputs, outputs)
    return output if a.return_lse is None else (output, lse if a.return_lse else a.lse)


_QUERIES = [
    ("lse", ", bool return_lse", "", "Tensor"),
    # The real call has no default overload. PyTorch aborts at exit if two have the same arguments.
    ("", ", bool return_lse", ", Tensor? workspace=None", "Tensor"),
]


@define("atb", *_mla_schemas(f"_{_MLA}_get_workspace", *_QUERIES))
def _multi_head_latent_attention_workspace(a: SimpleNamespace) -> torch.Tensor:
    """A workspace for `npu_multi_head_latent_attention`."""
    return workspace(*_mla_launch(a))


_RING = (
    "Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor value, Tensor mask, "
    "Tensor seqlen, int head_num, int kv_head_num, *, Tensor? pre_out=None, Tensor? prev_lse=None, "
    "float qk_scale=1, str? kernel_type=None, str? mask_type=None, str? input_layout=None, "
    "str? calc_type=None"
)


@define(
    "atb",
    f"npu_ring_mla({_RING}) -> (Tensor, Tensor)",
    f"npu_ring_mla.out({_RING}, Tensor(a!) output, Tensor(b!) softmax_lse) "
    "-> (Tensor(a!), Tensor(b!))",
    nullable=("mask",),
)
def _ring_mla(a: SimpleNamespace) -> tuple[torch.Tensor, torch.Tensor]:
    """RingMLA: prefill, and merging in a cached prefix."""
    call = "npu_ring_mla"
    kernel_types = {"kernel_type_high_precision": 1, "kernel_type_default": 0}
    params = made(
        ops.RingMLA,
        head_num=a.head_num,
        kv_head_num=a.kv_head_num,
        qk_scale=a.qk_scale,
        kernel_type=choice(call, a, "kernel_type", **kernel_types),
        mask_type=choice(call, a, "mask_type", no_mask=0, mask_type_triu=1),
        input_layout=choice(call, a, "input_layout", type_bsnd=0),
        calc_type=choice(call, a, "calc_type", calc_type_first_ring=1, calc_type_default=0),
    )
    inputs = [a.q_nope, a.q_rope, a.k_nope, a.k_rope, a.value, a.mask, on_host(call, a, "seqlen")]
    if params.merges:
        inputs += [a.pre_out, a.prev_lse]
    elif a.calc_type is None and a.pre_out is not None:
        problem = "is ignored, since a call without calc_type starts afresh"
        warn(IGNORED_RESULT, f"{call} pre_out: {problem}")
    return _launch_into(call, params, inputs, output=a.output, softmax_lse=a.softmax_lse)


_LOAD = (
    "Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens, *, "
    "Tensor? seq_starts=None, bool cumsum=False"
)


@define(
    "atb",
    f"npu_paged_cache_load({_LOAD}) -> (Tensor, Tensor)",
    f"npu_paged_cache_load.out({_LOAD}, Tensor(a!) key, Tensor(b!) value) "
    "-> (Tensor(a!), Tensor(b!))",
)
def _paged_cache_load(a: SimpleNamespace) -> tuple[torch.Tensor, torch.Tensor]:
    """PagedCacheLoad: gathers sequences from a paged cache."""
    call, key, value = "npu_paged_cache_load", a.key, a.value
    nz = is_nz(a.key_cache, assumed=a.seq_starts is None)
    if not nz and a.seq_starts is None:
        raise NO_STARTS.error(f"{call} seq_starts: expected a tensor beside an ND cache, got None")
    if nz and key is None and mode().has_data:
        raise NZ_OUTPUTS.error(f"{call}: expected key= and value= beside an NZ cache, got neither")
    params = made(
        ops.PagedCacheLoad,
        kv_cache_cfg="nz" if nz else "nd",
        is_seq_lens_cumsum_mode=a.cumsum,
        has_seq_starts=a.seq_starts is not None,
    )
    if key is None:
        lengths = a.context_lens.cpu().flatten()  # The real call waits for them too.
        count = torch.sym_int((lengths[-1:] if a.cumsum else lengths).sum().clamp(min=0).item())
        key, value = (_empty(x, count, *x.shape[2:]) for x in (a.key_cache, a.value_cache))
    rows = [destination(call, "key", key), destination(call, "value", value)]
    starts = [] if nz else [a.seq_starts]
    launch(
        params, [a.key_cache, a.value_cache, a.block_table, a.context_lens, *rows, *starts], rows
    )
    return key, value


_PREPROCESS = (
    "Tensor input, Tensor gamma0, Tensor beta0, Tensor wdqkv, Tensor descale0, Tensor gamma1, "
    "Tensor beta1, Tensor wuq, Tensor descale1, Tensor gamma2, Tensor cos, Tensor sin, Tensor wuk, "
    "Tensor kv_cache, Tensor kv_cache_rope, Tensor slotmapping, *, Tensor? quant_scale0=None, "
    "Tensor? quant_offset0=None, Tensor? bias0=None, Tensor? quant_scale1=None, "
    "Tensor? quant_offset1=None, Tensor? bias1=None, Tensor? ctkv_scale=None, "
    "Tensor? q_nope_scale=None, str? cache_mode=None, str? quant_mode=None"
)
_PREPROCESS_OUTPUTS = ("q_out0", "kv_cache_out0", "q_out1", "kv_cache_out1")


@define(
    "atb",
    f"npu_mla_preprocess({_PREPROCESS}) -> (Tensor, Tensor, Tensor, Tensor)",
    f"npu_mla_preprocess.out({_PREPROCESS}, Tensor(a!) q_out0, Tensor(b!) kv_cache_out0, "
    "Tensor(c!) q_out1, Tensor(d!) kv_cache_out1) "
    "-> (Tensor(a!), Tensor(b!), Tensor(c!), Tensor(d!))",
    nullable=("kv_cache_rope",),
)
def _mla_preprocess(a: SimpleNamespace) -> tuple[torch.Tensor, ...]:
    """MlaPreprocess: the fused prologue of an MLA layer."""
    call = "npu_mla_preprocess"
    params = made(
        ops.MlaPreprocess,
        cache_mode=choice(call, a, "cache_mode", **_CACHE_MODES),
        quant_mode=choice(call, a, "quant_mode", per_token_quant_symm=1, per_tensor_quant_asymm=0),
    )
    if params.quant_mode:  # The real wrapper drops what a mode does not use.
        a.quant_scale0 = a.quant_offset0 = a.bias0 = None
        a.quant_scale1 = a.quant_offset1 = a.bias1 = None
    if a.cache_mode != "int8_nzcache":
        a.ctkv_scale = a.q_nope_scale = None
    inputs = [
        a.input,
        *(a.gamma0, a.beta0, a.quant_scale0, a.quant_offset0, a.wdqkv, a.descale0, a.bias0),
        *(a.gamma1, a.beta1, a.quant_scale1, a.quant_offset1, a.wuq, a.descale1, a.bias1),
        *(a.gamma2, a.cos, a.sin, a.wuk, a.kv_cache, a.kv_cache_rope, a.slotmapping),
        *(a.ctkv_scale, a.q_nope_scale),
    ]
    if a.q_out0 is None:  # The caches that come back hold the new tokens and nothing else.
        a.kv_cache_out0, a.kv_cache_out1 = fresh_like(a.kv_cache), fresh_like(a.kv_cache_rope)
    return _launch_into(call, params, inputs, **{x: vars(a)[x] for x in _PREPROCESS_OUTPUTS})
