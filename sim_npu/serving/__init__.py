"""What a serving loop needs round the operators: pages, masks, layouts, angles and weights."""

from sim_npu.files.model_config import ModelConfig
from sim_npu.ops.masks import mask_free_mask, prefill_mask, spec_mask, window_mask
from sim_npu.serving.checkpoint import load_layer_weights
from sim_npu.serving.layer import DeepseekAttention
from sim_npu.serving.packing import PackedAttention, pack_attention
from sim_npu.serving.pages import OutOfPagesError, PageAllocator
from sim_npu.serving.rope import rope_tables
from sim_npu.serving.sizing.architecture import Architecture
from sim_npu.serving.sizing.fitting import Fit, fit
from sim_npu.serving.weights import AttentionLayer
from sim_npu.tensor import cache_from_nz, cache_to_nz, from_nz, to_nz

__all__ = [
    "Architecture",
    "AttentionLayer",
    "DeepseekAttention",
    "Fit",
    "ModelConfig",
    "OutOfPagesError",
    "PackedAttention",
    "PageAllocator",
    "cache_from_nz",
    "cache_to_nz",
    "fit",
    "from_nz",
    "load_layer_weights",
    "mask_free_mask",
    "pack_attention",
    "prefill_mask",
    "rope_tables",
    "spec_mask",
    "to_nz",
    "window_mask",
]
