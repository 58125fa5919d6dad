"""Operators. Each is a frozen dataclass of parameters, launched through `Operation`.

Every operator beneath this package is found and exported. Those imported by name here are also
known to type checkers.
"""

# ruff: noqa: F401

import importlib
import pkgutil
from typing import Any

from sim_npu.ops import masks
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
from sim_npu.ops.cache.tables import BlockTable
from sim_npu.ops.define import (
    Bool,
    Check,
    Declared,
    Float,
    Int,
    Ints,
    Operator,
    Require,
    Rowwise,
    T,
    Tolerance,
    TorchCall,
    Whole,
    Within,
    Work,
    param,
    register,
)
from sim_npu.ops.define.registry import from_json, operators, registered
from sim_npu.ops.matmul.batch_matmul import TransposeBatchMatMul
from sim_npu.ops.matmul.linear import Linear
from sim_npu.ops.movement.concat_d import ConcatD
from sim_npu.ops.movement.copies import Concat, Split, Transpose
from sim_npu.ops.movement.transdata import Transdata
from sim_npu.ops.norm.atb_rms_norm import RmsNorm
from sim_npu.ops.norm.rms_norm import AclRmsNorm, AddRmsNorm
from sim_npu.ops.quant.dynamic_quant import DynamicQuant
from sim_npu.ops.rope.atb_rope import Rope
from sim_npu.ops.rope.interleave import InterleaveRope

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
_FOUND = {kind.__name__: kind for kind in registered() if kind.__module__.startswith(__name__)}
_IMPORTED = {name for name in dir() if name[0].isupper()} - {"Any"}
__all__ = sorted({*_FOUND, *_IMPORTED, "from_json", "masks", "operators", "param", "register"})


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _FOUND[name]
