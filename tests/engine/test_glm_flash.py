"""GLM-5.3-Flash, with a layer of Kimi's delta attention and one of pooled sparse attention."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.engine import capacity, checkpoints, models, runs
from tests.engine.runs import assert_rounding, errors

pytestmark = runs.needs_newer

TOP_K = 128
CONFIG = {"vocab_size": models.VOCABULARY, "hidden_size": 1024, "max_position_embeddings": 1024}
CONFIG |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "indexed_attention"]}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 128}
CONFIG |= {"linear_num_heads": 2, "index_topk": TOP_K, "index_kpool": 4, "pad_token_id": None}
CONFIG |= {"mlp_layer_types": ["dense", "sparse"], "intermediate_size": 256}
CONFIG |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
PLUGIN = {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True}
PLUGIN |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 0}
PLUGIN |= {"architectures": ["Glm5NextForCausalLM"], "dtype": "bfloat16"}
"""What the plug-in reads of a configuration, and `transformers` does not."""
PUBLISHED = {"forget_gate.": "", "attn_hc.": "hc_attn_", "ffn_hc.": "hc_ffn_"}
"""From the names of `transformers` to the checkpoint's."""


def drawn(name, shape):
    """A weight that is large enough for its part of the model to show in the result."""
    if name.endswith(("A_log", "dt_bias")):
        mean, spread = (0, 0.2) if name.endswith("A_log") else (-5, 1)  # The state decays slowly.
    elif name.endswith(("bias", "base", "ape")) or "embed" in name:
        mean, spread = 0, 0.3 if "correction" in name or "embed" in name else 1
    elif "norm" in name or name.endswith("scale"):
        mean, spread = 1, 0.2
    else:
        gain = 3 if "1.self_attn.o_proj" in name else 0.3 if "experts.down" in name else 1
        mean, spread = 0, gain / shape[-1] ** 0.5
    return torch.normal(mean, spread, shape).bfloat16().float()


def save(folder):
    """Returns the same model in float32. `transformers` has a head only for the one with images."""
    torch.manual_seed(0)
    config = transformers.Glm5NextTextConfig(**CONFIG)
    body = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
    weights = {name: drawn(name, x.shape) for name, x in body.state_dict().items()}
    body.load_state_dict(weights)
    head = drawn("head", (config.vocab_size, config.hidden_size))
    weights = {f"model.{name}": x for name, x in weights.items()} | {"lm_head.weight": head}
    parts = checkpoints.published(weights, PUBLISHED, ("gate_proj", "up_proj", "down_proj"))
    parts = checkpoints.split(parts, "conv1d", ("q_conv1d", "k_conv1d", "v_conv1d"))
    save_file(parts, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config.to_dict() | PLUGIN))
    return lambda ids: SimpleNamespace(logits=body(ids, use_cache=False)[0] @ head.T)


INT8 = {"kv_cache_dtype": "int8", "attention_config": {"indexer_kv_dtype": "int8"}}
MODES = {"eager": {"enforce_eager": True}, "graph": {}, "int8": INT8}


@pytest.mark.parametrize("mode", MODES)
def test_every_log_probability(tmp_path, mode):
    """The first request has no whole pool until it decodes, and the second comes in chunks."""
    model = save(tmp_path)
    requests = [runs.request(length, text=length, prompt_logprobs=0) for length in (2, 301)]
    engine = {"max_num_batched_tokens": 126, "num_gpu_blocks_override": 64, "max_model_len": 512}
    run = runs.served(tmp_path, requests, **engine | MODES[mode])
    runs.assert_findings(run.output)
    if mode != "int8":  # `fit` has no flag for an indexer's keys in int8.
        capacity.assert_fit_agrees(tmp_path, run)
    short, long = (errors(model, result) for result in run.results)
    assert_rounding(long[:TOP_K])
    assert_rounding(long[TOP_K:-8], slack=2)  # Rounding swaps pools at the edge of the top-k.
    assert_rounding(np.concatenate([short, long[-8:]]), slack=2)  # There are few.
