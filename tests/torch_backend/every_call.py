"""Every overload that the dispatcher has in the stand-in's namespaces, and arguments for each.

A hand-written call belongs to a family, which gives arguments by name for all of its overloads.
"""

import mmap
import re

import pytest

from sim_npu import ops
from sim_npu.gate.signature import fold
from tests.helpers import SCALE, mla
from tests.torch_backend.conversions import upload
from tests.torch_backend.samples import DECLARED, TABLE, declared_call, mode, overload

torch = pytest.importorskip("torch")

NAMESPACES = ("npu", "atb", "_C_ascend", "cann_ops_transformer", "fla_npu")
COMMUNICATING = ["_mm_", "_distribute_", "_ffn_combine"]
"""The families that need a group of two ranks."""
PINNING = "register_pinned_host_mmap"
"""The family that can be neither called twice nor given a copy of its argument."""
NOT_MODELLED = ["npu::npu_grouped_matmul.List"]
"""Whatever their arguments, these raise `UnsupportedError`."""
FAMILIES = {}


def registered():
    names = torch._C._dispatch_get_all_op_names()
    return sorted(name for name in names if name.partition("::")[0] in NAMESPACES)


def family_of(name):
    """A declared call is a family by itself."""
    return name if name in DECLARED else next((x for x in FAMILIES if re.search(x, name)), None)


def members(family):
    names = [name for name in registered() if family_of(name) == family]
    assert names, f"No call belongs to {family}."
    return [name for name in names if name not in NOT_MODELLED]


def sample(name):
    """The overload, and fresh arguments by keyword, which are the same each time."""
    if name in DECLARED:
        # Only its unpaged form has a gradient.
        return declared_call(name, "batched" if name == "npu::npu_lightning_indexer" else None)[2:]
    torch.manual_seed(0)
    op, arguments = overload(name), {}
    values = {fold(key): value for key, value in FAMILIES[family_of(name)](name).items()}
    for argument in op._schema.arguments:
        if (key := fold(argument.name)) in values:
            listed = "List[int]" in str(argument.type) and isinstance(values[key], torch.Tensor)
            arguments[argument.name] = values[key].tolist() if listed else values[key]
    return op, arguments


def _family(pattern):
    return lambda function: FAMILIES.setdefault(pattern, function)


def _slots(params, names="", **sizes):
    """A sample by slot, whose leading inputs go by `names` too."""
    tensors = upload(params, **sizes)[1]
    return tensors | dict(zip(names.split(), tensors.values(), strict=False))


def _zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype, device="npu")


@_family("multi_head_latent_attention")
def _mla(name):
    t = _slots(mla(), "q_nope q_rope ctkv k_rope", lengths=[9, 5])
    t |= {"q_headnum": 16, "qk_scale": SCALE, "kv_headnum": 1, "return_lse": True}
    t |= {"output": _zeros(2, 16, 512), "lse": _zeros(2, 16, 1)}
    return t | {"calc_type": "calc_type_ring" if "lse" in name else None}


@_family("ring_mla")
def _ring(name):
    params = ops.RingMLA(head_num=2, kv_head_num=2, calc_type="first_ring")
    t = _slots(params, "q_nope q_rope k_nope k_rope", lengths=[9, 5])
    t |= {"head_num": 2, "kv_head_num": 2, "mask_type": "mask_type_triu"}
    return t | {"output": _zeros(14, 2, 128), "softmax_lse": _zeros(2, 14, dtype=torch.float32)}


@_family("paged_cache_load")
def _load(name):
    params = ops.PagedCacheLoad(kv_cache_cfg="nd", has_seq_starts=True)
    return _slots(params, "key_cache value_cache block_table", lengths=[9, 5])


def _preprocessed(t):
    t |= {"q_out0": _zeros(2, 1, 512), "q_out1": _zeros(2, 1, 64)}
    t |= {"kv_cache_out0": t["kvCache"], "kv_cache_out1": t["kvCacheRope"]}
    return t | {"cache_mode": "krope_ctkv", "quant_mode": "per_tensor_quant_asymm"}


@_family("atb::npu_mla_preprocess")
def _preprocess(name):
    params = ops.MlaPreprocess(cache_mode="krope_ctkv")
    return _preprocessed(_slots(params, tokens=2, heads=1, hidden=2048))


@_family("_C_ascend::mla_preprocess")
def _forked_preprocess(name):
    t = _slots(mode(ops.MlaPreprocessFork, "static"), "hiddenState", tokens=2, heads=1)
    t |= dict.fromkeys(("ctkv_scale", "q_nope_scale", "enable_inner_out"))
    return _preprocessed(t) | {"inner_out": _zeros(0)}


@_family("mla_prolog_v3_functional")
def _prolog(name):
    return declared_call("npu::npu_mla_prolog_v3")[3]


@_family("recurrent_gated_delta_rule_functional")
def _recurrent(name):
    return declared_call("npu::npu_recurrent_gated_delta_rule")[3]


@_family("reshape_and_cache|scatter_pa_kv_cache")
def _write(name):
    t = _slots(ops.ReshapeAndCache(), lengths=[7])
    return t | dict.fromkeys(("slot_indices", "slot_mapping"), t["slots"]) | {"cache_mode": "Norm"}


@_family("gather_pa_kv_cache")
def _gather(name):
    return _slots(ops.GatherPaKvCache(), lengths=[9, 5])


@_family("scatter_nd_update")
def _scatter_nd(name):
    t = _slots(ops.ScatterNdUpdate(), "input")
    return t | {"update": t["updates"]}


@_family("add_rms_norm_dynamic_quant")
def _norm_quant(name):
    return _slots(ops.AddRmsNormDynamicQuant())


@_family("attn_res_fwd")
def _attention_residual(name):
    options = ops.AttnRes.modes["boundary"]
    return _slots(ops.AttnRes(**options)) | options | {"norm_eps": 1e-5}


def _heads(params):
    heads = {"num_heads": params.head_num, "num_kv_heads": params.kv_head_num or params.head_num}
    return heads | {"scale_value": SCALE}


@_family("_npu_paged_attention")
def _paged(name):
    params = mode(ops.PagedAttention, "mla" if "mla" in name else "gqa")
    t = _slots(params, lengths=[9, 5]) | _heads(params) | {"mla_vheadsize": 512}
    out = _zeros(2, params.head_num, params.mla_v_head_size or 128)
    return t | {"block_table": t["blockTables"], "out": out}


@_family("_npu_flash_attention")
def _flash(name):
    if "qlens" in name:
        t = _slots(params := mode(ops.SelfAttention, "prefix"), lengths=[9, 5]) | _heads(params)
        t |= {"key_cache": t["key"], "value_cache": t["value"], "block_table": t["blockTables"]}
        return t | {"context_lens": t["kvSeqLen"], "out": _zeros(14, params.head_num * 128)}
    params = mode(ops.SelfAttention, "unmasked" if "unpad" in name else "encoder")
    t = _slots(params, lengths=[9, 5], width=128) | _heads(params)
    return t | {"out": _zeros(14, params.head_num, 128)}


@_family("fused_infer_attention_score")
def _fused(name):
    params = ops.FusedInferAttentionScore(num_heads=4, input_layout="BNSD")
    t = dict(list(_slots(params, lengths=[20, 20]).items())[:3])
    t |= {"num_heads": 4, "num_query_heads": 4, "input_layout": "BNSD"}
    t |= {"softmax_lse_flag": True, "return_softmax_lse": True}
    rows = t["query"].shape[:-1]
    return t | {"out": [_zeros(*rows, 128), _zeros(*rows, 1, dtype=torch.float32)]}


@_family("fusion_attention")
def _fusion(name):
    t = _slots(mode(ops.FlashAttentionScore, "causal"))
    return t | {"sparse_mode": 3, "head_num": 4, "input_layout": "BSND", "scale": 0.125}


@_family("attention_update")
def _update(name):
    t = list(_slots(ops.AttentionUpdate(sp=2)).values())
    return {"lse": t[:2], "local_out": t[2:], "update_type": 1}


@_family("_npu_rotary_embedding")
def _rotary(name):
    options = {"head_size": 128, "cosSinCache": TABLE.npu(), "is_neox_style": True}
    return _slots(ops.RotaryEmbedding()) | options


@_family("grouped_matmul_swiglu_quant_v2")
def _swiglu_quant_v2(name):
    t = _slots(ops.GroupedMatmulSwigluQuantV2())
    t["weight"] = torch.ops.npu.npu_format_cast(t["weight"], 29)
    return t | {slot: [t[slot]] for slot in ("weight", "weightScale", "weightAssistMatrix")}


@_family("int4pack")
def _pack(name):
    return _slots(ops.ConvertWeightToInt4Pack())


@_family("grouped_matmul_swiglu_quant")
def _swiglu_quant(name):
    t = _slots(ops.GroupedMatmulSwigluQuant())
    if "tensor_list" in name:
        weights = [torch.ops.npu.npu_format_cast(each.clone(), 29) for each in t["weight"]]
        return t | {"weight": weights, "weightScale": list(t["weightScale"].clone())}
    return t | {"weight": torch.ops.npu.npu_format_cast(t["weight"], 29)}


@_family("npu_grouped_matmul")
def _grouped(name):
    t = _slots(ops.GroupedMatmul())
    lists = {slot: [t[slot]] for slot in ("x", "weight", "bias")}
    return t | lists | {"split_item": 2, "group_type": 0}


@_family("format")
def _format(name):
    x, src = (torch.randn(7, 32).half().npu() for _ in range(2))
    return {"input": x, "acl_format": 29, "src": src}


@_family("device_print|get_physical_device_id|get_npu_view")
def _utilities(name):
    return {"user_device_id": 0, "msg": "here", "tensor": _zeros(2), "cpu_tensor": torch.ones(2)}


@_family("swap_blocks_batch|supports_eccpu_offload")
def _offload(name):
    return dict.fromkeys("xyz", torch.zeros(1, dtype=torch.int64)) | {"direction": 1}


@_family(PINNING)
def _pinning(name):
    return {"x": torch.frombuffer(mmap.mmap(-1, 4096), dtype=torch.uint8)}


def _group():
    backend = torch.distributed.group.WORLD._get_backend(torch.device("npu"))
    return backend.get_hccl_comm_name(torch.distributed.get_rank())


@_family("_mm_")
def _summed(name):
    x, weight = (torch.randn(shape).half().npu() for shape in ((8, 256), (256, 16)))
    return {"input": x, "x1": x, "x2": weight, "hcom": _group(), "world_size": 2}


@_family("_distribute_")
def _distributed(name):
    weights, ids = torch.rand(3, 8).topk(2)
    t = {"x": torch.randn(3, 1024).half().npu(), "expert_ids": ids.int().npu()}
    t |= {"group_ep": _group(), "ep_world_size": 2, "moe_expert_num": 8}
    t["ep_rank_id"] = torch.distributed.get_rank()
    if "dispatch" in name:
        return t
    rows, _, assist, _, counts, *_ = overload(name.replace("combine", "dispatch"))(**t)
    t |= dict.fromkeys(("assist_info_for_combine", "expand_idx"), assist)
    return t | {"expand_x": rows, "ep_send_counts": counts, "expert_scales": weights.npu()}


@_family("_ffn_combine")
def _fused_experts(name):
    torch.npu.config.allow_internal_format = True  # A rank has no fixture to do that.
    t = _slots(ops.DispatchFfnCombine(world_size=2))
    t |= {slot: [torch.ops.npu.npu_format_cast(t[slot], 29)] for slot in ("weight1", "weight2")}
    t |= {slot: [] for slot in ("scale1", "scale2", "bias1", "bias2")}
    t |= {"out": torch.zeros_like(t["x"]), "expert_token_nums": _zeros(3, dtype=torch.int32)}
    return t | {"group": _group(), "max_output_size": 64}
