"""DeepSeek-V4 with a layer of each kind, against `transformers`.

Tokens would hide a wrong mixing matrix or rotary row, so every log-probability is compared.
"""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.engine import capacity, checkpoints, models, runs
from tests.engine.runs import assert_rounding, errors

pytestmark = runs.needs_newer

# These are the least sizes that the compressor, attention and the indexer take. There is no YaRN,
# which the plug-in applies to layers without a compressor too, and `transformers` does not.
CONFIG = {"vocab_size": models.VOCABULARY, "hidden_size": 1024, "max_position_embeddings": 4096}
CONFIG |= {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "sliding_window": 128}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 512}
CONFIG |= {"qk_rope_head_dim": 64, "q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2}
CONFIG |= {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 512}
CONFIG |= {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
CONFIG |= {"moe_intermediate_size": 128, "num_hash_layers": 2, "routed_scaling_factor": 1.5}
CONFIG |= {"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "norm_topk_prob": True}
CONFIG |= {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "rms_norm_eps": 1e-6}
CONFIG |= {"swiglu_limit": 1.5, "hidden_act": "silu", "num_nextn_predict_layers": 0}
CONFIG |= {"rope_theta": 10000, "compress_rope_theta": 160000, "tie_word_embeddings": False}
CONFIG |= {"architectures": ["DeepseekV4ForCausalLM"], "bos_token_id": 0, "eos_token_id": 1}
SELECTIVE = 2052
"""The first position for which the indexer leaves an entry out."""
ENGINE = {"max_num_batched_tokens": 190, "num_gpu_blocks_override": 512, "max_model_len": 3072}
REQUESTS = [runs.request(n, text=n, prompt_logprobs=0, max_tokens=16) for n in (3, 120, 290)]

PUBLISHED = {
    "compressor.indexer.scorer.": "indexer.",
    "compressor.indexer.q_b_proj": "indexer.wq_b",
    "compressor.indexer.": "indexer.compressor.",
    "compressor.kv_norm": "compressor.norm",
    "compressor.gate_proj": "compressor.wgate",
}
"""From the names of `transformers` to the checkpoint's, to be replaced in order."""
PUBLISHED |= {"position_bias": "ape", "kv_proj": "wkv", "q_a_proj": "wq_a", "q_b_proj": "wq_b"}
PUBLISHED |= {"q_a_norm": "q_norm", "o_a_proj": "wo_a", "o_b_proj": "wo_b", "sinks": "attn_sink"}
PUBLISHED |= {"attn_hc.": "hc_attn_", "ffn_hc.": "hc_ffn_", "hc_head.hc_": "hc_head_"}
PUBLISHED |= {"self_attn": "attn", ".mlp.": ".ffn.", "e_score_correction_bias": "bias"}
PUBLISHED |= {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
PUBLISHED |= {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
PUBLISHED |= {"embed_tokens": "embed", "lm_head": "head", "model.": ""}


def drawn(name, shape):
    """A weight that is large enough for its part of the model to show in the result."""
    if name.endswith("tid2eid"):
        return torch.rand(shape[0], CONFIG["n_routed_experts"]).topk(shape[1]).indices.int()
    if name.endswith("layers.2.self_attn.compressor.kv_norm.weight"):
        mean, spread = 4, 0.8  # Its one or two entries compete with a window of 128 tokens.
    elif "norm" in name or name.endswith("scale"):
        mean, spread = 1, 0.2
    elif name.endswith("sinks"):
        mean, spread = 3, 1
    elif name.endswith(("bias", "base")) or "embed" in name:
        mean, spread = 0, 0.3 if "correction" in name or "embed" in name else 1
    else:
        gain = 3 if "o_b_proj" in name else 0.3 if "experts.down" in name else 1
        mean, spread = 0, gain / shape[-1] ** 0.5
    values = torch.normal(mean, spread, shape).bfloat16()
    return values if name.endswith(("weight", "proj")) else values.float()


def save(folder, **changes):
    torch.manual_seed(3)
    config = transformers.DeepseekV4Config(**CONFIG | changes, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    weights = {name: drawn(name, x.shape) for name, x in model.state_dict().items()}
    model.load_state_dict(weights)
    parts = checkpoints.published(weights, PUBLISHED, ("w1", "w3", "w2"))
    save_file(parts, folder / "model.safetensors")
    described = CONFIG | changes | {"model_type": "deepseek_v4", "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(described))
    return model


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_every_log_probability(tmp_path, mode):
    """The second request fills a group of 128 while it decodes."""
    model = save(tmp_path)
    lengths = 3, 125, 2900 if mode == "eager" else 290
    requests = [runs.request(length, text=length, prompt_logprobs=0) for length in lengths]
    run = runs.served(tmp_path, requests, enforce_eager=mode == "eager", **ENGINE)
    runs.assert_findings(run.output)
    capacity.assert_fit_agrees(tmp_path, run)
    found = [errors(model, result) for result in run.results]
    assert_rounding(np.concatenate([each[-8:] for each in found]), slack=2)  # There are few.
    window, entry, entries, selective = np.split(found[2], [128, 256, SELECTIVE])
    for span in (found[1], window, entry, entries):
        assert_rounding(span)
    if mode == "eager":
        assert_rounding(selective, slack=2)  # Only the plug-in quantises the indexer.


def test_quantised_on_two_devices(tmp_path):
    """W8A8, as for an A2: experts, queries and keys in int8, with a scale for each row."""
    model = save(tmp_path, num_attention_heads=8)
    checkpoints.quantise(model, tmp_path, dynamic=("wq_a", "wq_b", "attn.wkv", "w1", "w2", "w3"))
    engine = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "quantization": "ascend"}
    run = runs.served(tmp_path, REQUESTS, flags=["--devices=2"], **ENGINE | engine)
    runs.assert_findings(run.output)
    capacity.assert_fit_agrees(tmp_path, run)
    for result in run.results[1:]:
        assert_rounding(errors(model, result), slack=2)


def add_draft_layer(model, folder):
    """It guesses from the last token's embedding, made so large that it is right at times."""
    weights, config = load_file(folder / "model.safetensors"), folder / "config.json"
    for embedding in (weights["embed.weight"], model.model.embed_tokens.weight.data):
        embedding *= 8
    added = {key: x for key, x in weights.items() if key.startswith(("hc_head", "norm", "head"))}
    for part in ("layers.0.attn", "layers.0.hc_", "layers.2.ffn"):  # No compressor, and no hash.
        added |= {key.split(".", 2)[2]: x for key, x in weights.items() if key.startswith(part)}
    same = torch.eye(CONFIG["hidden_size"]).bfloat16()
    added |= {"e_proj.weight": 8 * same, "h_proj.weight": same / 8}
    added |= dict.fromkeys(("enorm.weight", "hnorm.weight"), same.diag())
    added["emb.tok_emb.weight"] = weights["embed.weight"]
    weights |= {f"mtp.0.{key}": x.clone() for key, x in added.items()}
    save_file(weights, folder / "model.safetensors")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_nextn_predict_layers": 1}))


def test_drafts(tmp_path):
    """A refused draft must leave no trace in the compressor's state, or among the entries."""
    model = save(tmp_path)
    add_draft_layer(model, tmp_path)
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    run = runs.served(
        tmp_path, REQUESTS, speculative_config=drafts, disable_log_stats=False, **ENGINE
    )
    runs.assert_findings(run.output, "copy.source-partly-written")
    capacity.assert_fit_agrees(tmp_path, run)
    assert_rounding(np.concatenate([errors(model, x)[-16:] for x in run.results]), slack=2)
    accepted, drafted = (run.counters[f"spec_decode_num_{x}_tokens"] for x in ("accepted", "draft"))
    assert 0 < accepted < drafted
