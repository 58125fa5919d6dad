"""A valid call of each kind that the stand-in has."""

import dataclasses

import torch

import sim_npu as npu
from sim_npu import ops, testing
from sim_npu.gate.signature import fold
from tests.helpers import SCALE, mla
from tests.torch_backend.conversions import upload

DECLARED = {
    text.partition("(")[0]: (kind, text)
    for kind in ops.operators()
    if kind.__module__.startswith("sim_npu.") and "torch" in vars(kind) and kind.torch
    for text in kind.torch.schemas
}
TABLE = torch.linspace(-1, 1, 40 * 128).view(40, 128).half()


def overload(name):
    namespace, _, name = name.partition("::")
    name, _, which = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), which or "default")


def declared_call(name, only=None, **sizes):
    """A sample of the first mode that the schema can express, as arguments of the call."""
    kind, op = DECLARED[name][0], overload(name)
    targets = {fold(kind.torch.names.get(a.name, a.name)): a for a in op._schema.arguments}
    for mode in [kind.modes[only]] if only else kind.modes.values():
        params = kind(**mode)
        arrays, tensors = upload(params, **sizes)
        if targets.keys() >= set(map(fold, [*mode, *tensors])):
            break
    slots, expected = params.signature().outputs, testing.reference(params, arrays)
    first = next(iter(tensors.values()))
    tensors |= {s.name: first.new_zeros(x.shape) for s, x in zip(slots, expected, strict=True)}
    values = {fold(key): x for key, x in (dataclasses.asdict(params) | tensors).items()}
    arguments = {}
    for target, argument in targets.items():
        value, kind_of = values.get(target), str(argument.type)
        if argument.name.endswith("dtype") and value is not None:
            value = getattr(torch, npu.DType.of(value).numpy.name)
        elif isinstance(value, torch.Tensor) and "List" in kind_of:
            value = [value] if "Tensor" in kind_of else value.tolist()
        elif isinstance(value, npu.ops.define.Choice):
            value = value.name.lower() if "str" in kind_of else int(value)
        if argument.name in ("weight_dq", "weight_uq_qr", "weight_dkv_kr"):
            value = torch.ops.npu.npu_format_cast(value, 29)
        if value is not None or not argument.has_default_value():
            arguments[argument.name] = value
    return params, arrays, op, arguments


def listed(params, **sizes):
    return list(upload(params, **sizes)[1].values())


def mode(kind, name):
    return kind(**kind.modes[name])


def written_by(call, t, like):
    out = torch.zeros_like(like)
    call(*t, out)
    return out


def fused(call, heads):
    params = ops.FusedInferAttentionScore(num_heads=4, input_layout="BNSD")
    options = {heads: 4, "input_layout": "BNSD"}
    return (lambda n: listed(params, lengths=[20] * n)[:3]), lambda t: call(*t, **options)


def irregular():
    npu_, atb = torch.ops.npu, torch.ops.atb
    ring = ops.RingMLA(head_num=2, kv_head_num=2, calc_type="first_ring")
    scatter = ops.ScatterPaKvCache(cache_mode="norm")
    return {
        "mla": (
            lambda n: listed(mla(), lengths=[9] * n),
            lambda t: atb.npu_multi_head_latent_attention(*t, 16, SCALE, 1),
        ),
        "ring": (
            lambda n: listed(ring, lengths=[9] * n),
            lambda t: atb.npu_ring_mla(*t, 2, 2, mask_type="mask_type_triu"),
        ),
        "load": (
            lambda n: listed(ops.PagedCacheLoad(kv_cache_cfg="nd"), lengths=[9] * n),
            lambda t: atb.npu_paged_cache_load(*t[:4], seq_starts=0 * t[3], key=t[4], value=t[5]),
        ),
        "write": (
            lambda n: listed(ops.ReshapeAndCache(), lengths=[n]),
            lambda t: atb._npu_reshape_and_cache(*t),
        ),
        "paged": (
            lambda n: listed(mode(ops.PagedAttention, "mla"), lengths=[9] * n),
            lambda t: written_by(
                atb._npu_paged_attention_mla, [*t[:2], 1, 16, SCALE, *t[2:], 512], t[0][..., :512]
            ),
        ),
        "flash": (
            lambda n: listed(mode(ops.SelfAttention, "encoder"), lengths=[9] * n),
            lambda t: written_by(atb._npu_flash_attention, [*t, SCALE, 2, 2], t[2]),
        ),
        "fused": fused(npu_.npu_fused_infer_attention_score, "num_heads"),
        "fused-v2": fused(npu_.npu_fused_infer_attention_score_v2, "num_query_heads"),
        "update": (
            lambda n: listed(ops.AttentionUpdate(sp=2), rows=n),
            lambda t: npu_.npu_attention_update(t[:2], t[2:], 1),
        ),
        "gather": (
            lambda n: listed(ops.GatherPaKvCache(), lengths=[9] * n),
            lambda t: npu_.npu_gather_pa_kv_cache(*t[:6], seq_offset=t[6]),
        ),
        "scatter": (
            lambda n: listed(scatter, lengths=[n]),
            lambda t: npu_.npu_scatter_pa_kv_cache(t[0], t[3], t[1], t[4], t[2], cache_mode="Norm"),
        ),
        "scatter-nd": (
            lambda n: listed(ops.ScatterNdUpdate(), tokens=n),
            lambda t: npu_.npu_scatter_nd_update_(*t),
        ),
        "paged-gqa": (
            lambda n: listed(mode(ops.PagedAttention, "gqa"), lengths=[9] * n),
            lambda t: written_by(atb._npu_paged_attention, [*t[:3], 2, 6, SCALE, *t[3:]], t[0]),
        ),
        "unpad": (
            lambda n: listed(mode(ops.SelfAttention, "unmasked"), lengths=[9] * n, width=128),
            lambda t: written_by(
                atb._npu_flash_attention_unpad,
                [*(x.flatten(1) for x in t[:3]), t[3], SCALE, 4, 2],
                t[0].flatten(1),
            ),
        ),
        "fusion": (
            lambda n: listed(mode(ops.FlashAttentionScore, "causal"), rows=n),
            lambda t: npu_.npu_fusion_attention(*t[:3], 4, "BSND", atten_mask=t[3], sparse_mode=3)[
                0
            ],
        ),
        "rotary": (
            lambda n: listed(ops.RotaryEmbedding(), tokens=n),
            lambda t: atb._npu_rotary_embedding(t[2], t[0], t[1], 128, TABLE.npu(), True),
        ),
        "grouped": (
            lambda n: listed(ops.GroupedMatmul(), rows=n),
            lambda t: npu_.npu_grouped_matmul(
                t[:1], t[1:2], group_list=t[3], split_item=2, group_type=0
            ),
        ),
        "split-k": (
            lambda n: listed(ops.GroupedMatmulSplitK(), rows=n),
            lambda t: npu_.npu_grouped_matmul(
                [t[0].T], t[1:2], group_list=t[2], split_item=3, group_type=2
            ),
        ),
        "format": (
            lambda n: [torch.randn(n, 32).half().npu()],
            lambda t: npu_.npu_format_cast(t[0], 29) + 1,
        ),
    }
