"""The CANN toolkit's layer operators, which `torch_npu` calls. They refuse with ACL's statuses."""

from sim_npu.ops.toolkit.batch_matmul import TransposeBatchMatMul
from sim_npu.ops.toolkit.dense_layer import MatmulAddFp32, SwiGlu
from sim_npu.ops.toolkit.dynamic_quant import DynamicQuant
from sim_npu.ops.toolkit.interleave_rope import InterleaveRope
from sim_npu.ops.toolkit.kv_cache import KvRmsNormRopeCache
from sim_npu.ops.toolkit.norms import AclRmsNorm, AddRmsNorm
from sim_npu.ops.toolkit.prolog import MlaPrologV2
from sim_npu.ops.toolkit.top_k_top_p import TopKTopP

__all__ = [
    "AclRmsNorm",
    "AddRmsNorm",
    "DynamicQuant",
    "InterleaveRope",
    "KvRmsNormRopeCache",
    "MatmulAddFp32",
    "MlaPrologV2",
    "SwiGlu",
    "TopKTopP",
    "TransposeBatchMatMul",
]
