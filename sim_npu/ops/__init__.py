"""Operators. Each is a frozen dataclass of parameters, launched through `Operation`."""

from sim_npu.ops import masks
from sim_npu.ops.activation.swiglu import SwiGlu
from sim_npu.ops.attention.attention_update import AttentionUpdate
from sim_npu.ops.attention.fa_update import FaUpdate
from sim_npu.ops.attention.fused import FusedInferAttentionScore
from sim_npu.ops.attention.mla import MultiLatentAttention
from sim_npu.ops.attention.paged_attention import PagedAttention
from sim_npu.ops.attention.ring import RingMLA
from sim_npu.ops.attention.self_attention import SelfAttention
from sim_npu.ops.cache.kv_rms_norm_rope import KvRmsNormRopeCache
from sim_npu.ops.cache.pa_kv_cache import GatherPaKvCache, ScatterPaKvCache
from sim_npu.ops.cache.paged_cache_load import PagedCacheLoad
from sim_npu.ops.cache.preprocess import MlaPreprocess
from sim_npu.ops.cache.prolog import MlaPrologV2
from sim_npu.ops.cache.reshape_and_cache import ReshapeAndCache
from sim_npu.ops.cache.scatter_nd_update import ScatterNdUpdate
from sim_npu.ops.define.jax_operator import JaxOperator
from sim_npu.ops.define.params import Bool, Float, Int, Ints, param
from sim_npu.ops.define.protocol import Operator
from sim_npu.ops.define.registry import from_json, operators, register
from sim_npu.ops.matmul.batch_matmul import TransposeBatchMatMul
from sim_npu.ops.matmul.linear import Linear
from sim_npu.ops.matmul.matmul_add import MatmulAddFp32
from sim_npu.ops.movement.concat_d import ConcatD
from sim_npu.ops.movement.copies import Concat, Split, Transpose
from sim_npu.ops.movement.transdata import Transdata
from sim_npu.ops.norm.atb_rms_norm import RmsNorm
from sim_npu.ops.norm.rms_norm import AclRmsNorm, AddRmsNorm
from sim_npu.ops.quant.dynamic_quant import DynamicQuant
from sim_npu.ops.rope.atb_rope import Rope
from sim_npu.ops.rope.interleave import InterleaveRope
from sim_npu.ops.sampling.top_k_top_p import TopKTopP

__all__ = [
    "AclRmsNorm",
    "AddRmsNorm",
    "AttentionUpdate",
    "Bool",
    "Concat",
    "ConcatD",
    "DynamicQuant",
    "FaUpdate",
    "Float",
    "FusedInferAttentionScore",
    "GatherPaKvCache",
    "Int",
    "InterleaveRope",
    "Ints",
    "JaxOperator",
    "KvRmsNormRopeCache",
    "Linear",
    "MatmulAddFp32",
    "MlaPreprocess",
    "MlaPrologV2",
    "MultiLatentAttention",
    "Operator",
    "PagedAttention",
    "PagedCacheLoad",
    "ReshapeAndCache",
    "RingMLA",
    "RmsNorm",
    "Rope",
    "ScatterNdUpdate",
    "ScatterPaKvCache",
    "SelfAttention",
    "Split",
    "SwiGlu",
    "TopKTopP",
    "Transdata",
    "Transpose",
    "TransposeBatchMatMul",
    "from_json",
    "masks",
    "operators",
    "param",
    "register",
]
