"""The families of models that `fit` knows, and how to read each one's `config.json`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sim_npu.files.config_keys import Keys
from sim_npu.serving.sizing.families import mixers, mlps
from sim_npu.serving.sizing.parts import Layer, Mixer


class Family(NamedTuple):
    mixer: Callable[[Keys, range], list[Mixer]]
    mlp: Callable[[Keys, range], list[mlps.Mlp]]
    tied: bool = False
    """Whether the head is the embedding, where the config does not say."""
    hyper: bool = False
    """Whether the residual has several streams, which hyper-connections mix."""
    drafts: bool = False
    """Whether it has a layer that predicts further tokens, where the config does not say."""

    def layers(self, keys: Keys) -> tuple[Layer, ...]:
        layers = keys.layers("num_hidden_layers")
        parts = zip(self.mixer(keys, layers), self.mlp(keys, layers), strict=True)
        return tuple(Layer(mixer=mixer, mlp=mlp, experts=many) for mixer, (mlp, many) in parts)


_llama = partial(mixers.windowed, usual=mixers.all_alike, divides=True)
_qwen2 = partial(mixers.windowed, usual=mixers.upper_layers_slide, divides=True)
_alternating = partial(mixers.windowed, usual=mixers.alternating)
_FAMILIES = {
    "llama mistral ministral": Family(_llama, mlps.dense),
    "mixtral": Family(_llama, mlps.experts_alone),
    "gemma2": Family(_alternating, mlps.dense, tied=True),
    "gemma3": Family(partial(mixers.windowed, usual=mixers.by_pattern), mlps.dense, tied=True),
    "gpt_oss": Family(_alternating, mlps.experts_alone),
    "qwen2 qwen2_vl qwen2_5_vl": Family(_qwen2, mlps.dense),
    "qwen2_moe": Family(_qwen2, mlps.qwen_experts),
    "qwen3 qwen3_vl": Family(mixers.qwen3, mlps.dense),
    "qwen3_moe qwen3_vl_moe": Family(_llama, partial(mlps.qwen_experts, shared=False)),
    "qwen3_5": Family(mixers.gated_delta, mlps.dense, drafts=True),
    "qwen3_5_moe qwen3_next": Family(mixers.gated_delta, mlps.qwen_experts, drafts=True),
    "glm4_moe": Family(_llama, mlps.dense_then_experts),
    "minimax_m2": Family(partial(mixers.windowed, usual=mixers.all_alike), mlps.experts_alone),
    "minimax_m3 minimax_m3_vl": Family(mixers.block_sparse, mlps.minimax_experts, drafts=True),
    "deepseek_v2 deepseek_v3 kimi_k2": Family(mixers.deepseek, mlps.dense_then_experts),
    "glm4_moe_lite": Family(mixers.deepseek, mlps.dense_then_experts),
    "deepseek_v32 glm_moe_dsa": Family(mixers.with_indexer, mlps.dense_then_experts),
    "deepseek_v4": Family(mixers.compressed, mlps.all_with_shared, hyper=True),
    "kimi_linear": Family(mixers.kimi, mlps.dense_then_experts),
    "glm5_next": Family(mixers.glm_flash, mlps.dense_then_experts, hyper=True),
}
FAMILIES = {kind: family for kinds, family in _FAMILIES.items() for kind in kinds.split()}
"""By `model_type`, without the `_text` that the language part of a larger model has."""

GEMMA3_UNSTATED = {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window_pattern": 6,
}
"""Gemma 3's published `text_config` has only what differs from these, as its class defines them."""
