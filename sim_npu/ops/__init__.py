"""Operators. Each is a frozen dataclass of parameters, launched through `Operation`."""

from sim_npu.ops import masks
from sim_npu.ops.attention_update import AttentionUpdate
from sim_npu.ops.base import Operator
from sim_npu.ops.blocks import Concat, RmsNorm, Rope, Split, Transpose
from sim_npu.ops.concat_d import ConcatD
from sim_npu.ops.fa_update import FaUpdate
from sim_npu.ops.fused import FusedInferAttentionScore
from sim_npu.ops.jax_operator import JaxOperator
from sim_npu.ops.linear import Linear
from sim_npu.ops.mla import MultiLatentAttention
from sim_npu.ops.pa_kv_cache import GatherPaKvCache, ScatterPaKvCache
from sim_npu.ops.paged_attention import PagedAttention
from sim_npu.ops.paged_cache_load import PagedCacheLoad
from sim_npu.ops.params import Bool, Float, Int, Ints, param
from sim_npu.ops.preprocess import MlaPreprocess
from sim_npu.ops.registry import from_json, operators, register
from sim_npu.ops.reshape_and_cache import ReshapeAndCache
from sim_npu.ops.ring import RingMLA
from sim_npu.ops.scatter_nd_update import ScatterNdUpdate
from sim_npu.ops.self_attention import SelfAttention
from sim_npu.ops.toolkit import (
    AclRmsNorm,
    AddRmsNorm,
    DynamicQuant,
    InterleaveRope,
    KvRmsNormRopeCache,
    MatmulAddFp32,
    MlaPrologV2,
    SwiGlu,
    TopKTopP,
    TransposeBatchMatMul,
)
from sim_npu.ops.transdata import Transdata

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
