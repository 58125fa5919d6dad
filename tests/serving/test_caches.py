"""`fit`'s caches and memory, against what vLLM-Ascend 0.35 itself found on a simulated device.

Every figure in `FOUND` was read from its engine, once it had sized its cache for that config.
"""

import json
import random
from dataclasses import replace
from typing import NamedTuple

import pytest

import sim_npu as npu
from sim_npu.device.chips import find_chip
from sim_npu.serving import Architecture, fit

MIB = 2**20
_SMALL = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512}
_SMALL |= {"num_hidden_layers": 2, "max_position_embeddings": 1024}
_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_EXPERTS |= {"moe_intermediate_size": 128, "first_k_dense_replace": 1}
_INDEXER = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048}
_FULL, _LINEAR = "full_attention", "linear_attention"

GROUPED = _SMALL | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
QWEN3 = GROUPED | {"model_type": "qwen3", "vocab_size": 151936, "tie_word_embeddings": True}
QWEN3 |= {"hidden_size": 2048, "intermediate_size": 6144, "max_position_embeddings": 40960}
QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8}
SPARSE_MLP = GROUPED | {"model_type": "qwen3_moe", "hidden_size": 1024, "num_hidden_layers": 1}
SPARSE_MLP |= {"num_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 256}
WINDOW = GROUPED | {"model_type": "mistral", "sliding_window": 1000}
WINDOW |= {"max_position_embeddings": 32768}
MIXED = WINDOW | {"num_hidden_layers": 7, "layer_types": [_FULL] * 2 + ["sliding_attention"] * 5}
BLOCKS = GROUPED | {"model_type": "minimax_m3_vl_text", "partial_rotary_factor": 0.5}
BLOCKS |= {"layer_types": [_FULL, "minimax_m3_sparse"], "mlp_layer_types": ["dense", "sparse"]}
BLOCKS |= {"index_n_heads": 2, "index_head_dim": 128, "index_block_size": 128}
BLOCKS |= {"index_topk_blocks": 2, "num_local_experts": 8, "num_experts_per_tok": 2}
BLOCKS |= {"intermediate_size": 128, "shared_intermediate_size": 128}
BLOCKS |= {"dense_intermediate_size": 512}

LATENT = _SMALL | _EXPERTS | {"model_type": "deepseek_v3", "num_attention_heads": 16}
LATENT |= {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128}
LATENT |= {"qk_rope_head_dim": 64, "v_head_dim": 128}
WIDE_LATENT = LATENT | {"hidden_size": 7168, "q_lora_rank": 1536, "first_k_dense_replace": 2}
INDEXED = LATENT | _INDEXER | {"model_type": "deepseek_v32", "max_position_embeddings": 4096}
INDEXED |= {"first_k_dense_replace": 2, "index_n_heads": 64}
BORROWING = LATENT | _INDEXER | {"model_type": "glm_moe_dsa", "num_hidden_layers": 4}
BORROWING |= {"qk_nope_head_dim": 192, "v_head_dim": 256}
BORROWING |= {"index_topk_freq": 3, "index_skip_topk_offset": 1}

HYBRID = _SMALL | {"model_type": "qwen3_5_text", "full_attention_interval": 2, "head_dim": 256}
HYBRID |= {"num_attention_heads": 2, "num_key_value_heads": 1, "partial_rotary_factor": 0.25}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4}
HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
DEEP = {"num_hidden_layers": 10, "full_attention_interval": 4}
WIDE = HYBRID | DEEP | {"num_attention_heads": 16, "num_key_value_heads": 2}
WIDE |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "mamba_ssm_dtype": "float32"}
WIDE |= {"max_position_embeddings": 262144, "mtp_num_hidden_layers": 1}
_TOWER = {"depth": 1, "hidden_size": 576, "num_heads": 8, "intermediate_size": 4304}
_TOWER |= {"out_hidden_size": 256, "num_position_embeddings": 64, "patch_size": 16}
_TOWER |= {"spatial_merge_size": 2, "temporal_patch_size": 2}
SEEING = {"model_type": "qwen3_5", "vision_config": _TOWER}
SEEING |= {"text_config": HYBRID | {"max_position_embeddings": 32768}}

_DELTA = {"num_heads": 12, "head_dim": 128, "short_conv_kernel_size": 4}
_DELTA |= {"kda_layers": [1, 2, 3, 5, 6, 7], "use_full_rank_gate": True}
KIMI = LATENT | {"model_type": "kimi_linear", "num_hidden_layers": 9, "intermediate_size": 128}
KIMI |= {"linear_attn_config": _DELTA, "mla_use_nope": True, "mla_use_output_gate": True}
KIMI |= {"num_experts_per_tok": 4, "routed_expert_hidden_size": 128}
INDEXED_KIMI = KIMI | {"dsa_config": _INDEXER | {"dsa_layers": [4, 8, 9]}}
FLASH = LATENT | _INDEXER | {"model_type": "glm5_next", "hidden_size": 1024, "hc_mult": 4}
FLASH |= {"num_attention_heads": 4, "qk_nope_head_dim": 256, "v_head_dim": 256}
FLASH |= {"qk_rope_head_dim": 0, "index_kpool": 4, "index_topk": 128, "intermediate_size": 256}
FLASH |= {"linear_num_heads": 8, "linear_head_dim": 128, "linear_conv_kernel_dim": 4}
FLASH |= {"num_hidden_layers": 6, "layer_types": [*[_LINEAR] * 3, _FULL, _LINEAR, _FULL]}

V4 = _SMALL | _EXPERTS | _INDEXER | {"model_type": "deepseek_v4", "hidden_size": 1024}
V4 |= {"num_attention_heads": 4, "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 128}
V4 |= {"o_lora_rank": 128, "o_groups": 2, "sliding_window": 128, "index_topk": 512, "hc_mult": 4}
V4 |= {"max_position_embeddings": 65536, "num_nextn_predict_layers": 1, "num_hidden_layers": 9}
V4 |= {"compress_ratios": [0, 0, *[4, 128] * 20, 4]}

INT8, DRAFTS = {"cache_mode": "int8_nzcache"}, {"draft_tokens": 2}
TWO, WHOLE = {"tensor_parallel": 2}, {"expert_parallel": True}


class Found(NamedTuple):
    config: dict
    context_len: int
    chunk: int
    options: dict
    sequence: int
    """The blocks that it keeps for one, times a block's bytes."""
    others: float
    """MiB of its weights, peak activation and non-torch memory."""
    concurrency: float


FOUND = {
    "grouped": Found(QWEN3, 8192, 2048, {}, 64 * 1048576, 1293, 877.1),
    "windows": Found(WINDOW, 8192, 512, {}, 17 * 262144, 130, 13482.1),
    "mixed windows": Found(
        MIXED | {"model_type": "gemma3_text"}, 8192, 512, {}, 115 * 917504, 148, 569.3
    ),
    "ignored windows": Found(
        MIXED | {"model_type": "qwen3"}, 8192, 512, {}, 64 * 917504, 140, 1023.0
    ),
    "block-sparse": Found(BLOCKS, 1024, 2048, {}, 8 * 294912, 122, 25470.0),
    "replicas": Found(
        SPARSE_MLP, 1024, 1024, WHOLE | {"data_parallel": 2}, 8 * 131072, 1100, 56328.9
    ),
    "replicas on an A3": Found(
        SPARSE_MLP, 1024, 1024, WHOLE | {"data_parallel": 2, "chip": "A3"}, 8 * 131072, 988, 56732.5
    ),
    "latent": Found(
        LATENT | {"max_position_embeddings": 163840}, 8192, 2048, {}, 64 * 294912, 194, 3179.8
    ),
    "latent on two": Found(
        LATENT | {"hidden_size": 1024}, 1024, 2048, TWO, 8 * 294912, 559, 25275.6
    ),
    "whole experts": Found(
        LATENT | {"hidden_size": 1024}, 1024, 2048, TWO | WHOLE, 8 * 294912, 1359, 24920.1
    ),
    "copied projections": Found(WIDE_LATENT, 1024, 64, {}, 8 * 294912, 398, 25347.0),
    "indexed": Found(INDEXED, 4096, 2048, {}, 32 * 360448, 145, 5207.7),
    "indexed int8": Found(INDEXED, 4096, 256, INT8, 32 * 233472, 123, 8043.0),
    "borrowed index": Found(BORROWING, 1024, 256, {}, 8 * 655360, 155, 11454.9),
    "hybrid": Found(HYBRID, 1024, 2048, {}, 6 * 262144, 120, 38206.0),
    "long chunks": Found(HYBRID, 1024, 8192, {}, 6 * 262144, 173, 38170.7),
    "padded groups": Found(WIDE, 8192, 512, {}, 16 * 4718592, 306, 793.3),
    "hybrid drafts": Found(
        WIDE | {"num_hidden_layers": 8}, 8192, 512, DRAFTS, 16 * 7077888, 295, 529.0
    ),
    "stages": Found(HYBRID | DEEP, 1024, 256, {"pipeline_parallel": 2}, 12 * 262144, 109, 19106.8),
    "kimi": Found(KIMI, 8192, 64, {}, 15 * 2654208, 216, 1506.8),
    "kimi int8": Found(INDEXED_KIMI, 8192, 64, INT8, 10 * 4202496, 213, 1427.6),
    "pooled index": Found(FLASH, 1024, 64, INT8, 8 * 1363968, 196, 5499.8),
    "compressed": Found(
        V4 | {"num_hidden_layers": 43, "n_routed_experts": 4},
        32768,
        64,
        {},
        194 * 1624832,
        675,
        188.8,
    ),
    "compressed drafts": Found(V4, 32768, 256, {"draft_tokens": 1}, 337 * 369280, 334, 481.1),
}


def sized(model, chip="A2", memory=None, **options):
    chip = replace(find_chip(chip), memory_bytes=memory or find_chip(chip).memory_bytes)
    model = Architecture.from_json(model) if isinstance(model, dict) else Architecture.load(model)
    return fit(model, npu.Device(chip), **{"batch": 1, "context_len": 1024} | options)


def others(result):
    return (result.weight_bytes + result.workspace_bytes + result.buffer_bytes) / MIB


@pytest.fixture(autouse=True)
def _default_buffers(monkeypatch):
    monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)


@pytest.mark.parametrize("name", FOUND)
def test_what_vllm_found(name):
    """Small layers of DeepSeek-V4 have a MiB each of float32 weights and of rounded allocations."""
    config, tokens, chunk, options, sequence, taken, concurrency = FOUND[name]
    result = sized(config, context_len=tokens, max_batched_tokens=chunk, **options)
    assert result.cache_bytes == sequence
    assert others(result) == pytest.approx(taken, rel=0.08 if "compressed" in name else 0, abs=12)
    assert result.concurrency == pytest.approx(concurrency, rel=0.001, abs=1)
    if "sliding_window" not in config:
        assert result.max_batch == pytest.approx(concurrency, rel=0.001, abs=1)


def test_only_one_sequence_needs_room_for_a_prefill_behind_its_window():
    """It has 1000 + 2 * 512 tokens, and the others 1000 + 2, each from inside a block of 128."""
    options = {"context_len": 8192, "max_batched_tokens": 512, "memory": 200 * MIB}
    most = sized(WINDOW, **options).max_batch
    full = sized(WINDOW, batch=most, **options)
    assert full.accepted and full.cache_bytes == (17 + 9 * (most - 1)) * 262144
    assert not sized(WINDOW, batch=most + 1, **options).accepted


def test_the_share_of_memory_is_vllms_and_can_be_set():
    def batch(memory, **options):
        return sized(HYBRID, memory=memory * MIB, **options).max_batch

    assert batch(1000) == batch(920, memory_utilization=1) == batch(1840, memory_utilization=0.5)
    assert batch(1000) > batch(900) > batch(100) == 0


def test_a_stage_without_layers_is_refused():
    assert sized(HYBRID, pipeline_parallel=3).rule == "model.split"


def seeing(folder, name=None, processor=None):
    (folder / "config.json").write_text(json.dumps(SEEING))
    if name:
        (folder / name).write_text(json.dumps(processor))
    return sized(folder, context_len=256, max_batched_tokens=256)


@pytest.mark.parametrize(
    ("name", "processor"),
    [
        ("processor_config.json", {"image_processor": {"size": {"longest_edge": 768**2}}}),
        ("preprocessor_config.json", {"size": {"longest_edge": 768**2}}),
        ("preprocessor_config.json", {"max_pixels": 768**2, "size": 224}),
    ],
)
def test_the_largest_image_is_the_processors(tmp_path, name, processor):
    """vLLM took 202 MiB with the first of these."""
    assert others(seeing(tmp_path)) > 2000  # Qwen's own processors take 16,384 tokens.
    assert others(seeing(tmp_path, name, processor)) == pytest.approx(202, abs=4)


def test_bad_sizes_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"preprocessor_config\.json.*max_pixels"):
        seeing(tmp_path, "preprocessor_config.json", {"max_pixels": "many"})
    with pytest.raises(ValueError, match="partial_rotary_factor to be a number from 0 to 1"):
        sized(HYBRID | {"partial_rotary_factor": "a quarter"})


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_layers_has_room_for_what_it_keeps(seed):
    """However the layers are grouped and staged, no stage is given less than it fills."""
    draw = random.Random(seed)
    kinds = draw.choices([_FULL, _LINEAR], [draw.random(), 0.5], k=2 * draw.randint(1, 8))
    config = HYBRID | {"num_hidden_layers": len(kinds), "layer_types": kinds}
    tokens, stages = draw.randint(1, 5000), draw.randint(1, 2)
    filled = kinds.count(_FULL) * tokens * 1024 + kinds.count(_LINEAR) * 2 * (4 * 128 * 128 * 2)
    result = sized(config, context_len=tokens, pipeline_parallel=stages)
    assert stages * result.cache_bytes >= filled
    assert sized(config, context_len=tokens, pipeline_parallel=stages, **DRAFTS).max_batch <= (
        result.max_batch
    )
