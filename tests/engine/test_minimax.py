"""MiniMax-M3 with a full and a block-sparse layer, against `transformers`."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.engine import capacity, checkpoints, models, runs
from tests.engine.runs import assert_rounding, errors

pytestmark = runs.needs_newer

BLOCK, CHOSEN = 128, 2
CONFIG = {"vocab_size": models.VOCABULARY, "hidden_size": 256, "max_position_embeddings": 1024}
CONFIG |= {"num_hidden_layers": 2, "layer_types": ["full_attention", "minimax_m3_sparse"]}
CONFIG |= {"num_attention_heads": 8, "num_key_value_heads": 2, "index_n_heads": 2}
CONFIG |= {"index_topk_blocks": CHOSEN, "mlp_layer_types": ["dense", "sparse"]}
CONFIG |= {"dense_intermediate_size": 512, "intermediate_size": 128, "swiglu_limit": 1.5}
CONFIG |= {"shared_intermediate_size": 128, "num_local_experts": 8, "num_experts_per_tok": 2}
CONFIG |= {"n_shared_experts": 1, "scoring_func": "sigmoid", "use_routing_bias": True}
CONFIG |= {"architectures": ["MiniMaxM3SparseForCausalLM"], "bos_token_id": 0, "eos_token_id": 1}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}

PUBLISHED = {"indexer.": "index_", "layers.1.mlp": "layers.1.block_sparse_moe"}
"""From the names of `transformers` to the checkpoint's, to be replaced in order."""
PUBLISHED |= {"gate.e_score": "e_score"}


def drawn(name, shape):
    """Attention is peaked and its output is large, so that a wrong block shows."""
    if "norm" in name:  # These are added to 1.
        return torch.normal(1.0 if "q_norm" in name else 0.0, 0.2, shape)
    if "embed" in name or "bias" in name:
        return torch.normal(0.0, 1 if "embed" in name else 0.1, shape)
    gain = 0.3 if "experts.down" in name else 2 if "1.self_attn.o_proj" in name else 1
    return torch.normal(0.0, gain / shape[-1] ** 0.5, shape)


def save(folder):
    torch.manual_seed(0)
    config = transformers.MiniMaxM3VLTextConfig(**CONFIG, rope_parameters=ROPE, use_cache=False)
    model = transformers.MiniMaxM3VLForCausalLM(config).eval()
    weights = {name: drawn(name, x.shape).bfloat16() for name, x in model.state_dict().items()}
    model.load_state_dict(weights)
    parts = checkpoints.published(weights, PUBLISHED, ("w1", "w3", "w2"))
    save_file(checkpoints.split(parts, "gate_up", ("gate", "up")), folder / "model.safetensors")
    config.save_pretrained(folder)
    return model


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_every_log_probability(tmp_path, mode):
    """The second request starts a block while it decodes, and the third has to leave some out."""
    model = save(tmp_path)
    requests = [runs.request(n, text=n, prompt_logprobs=0) for n in (3, BLOCK - 3, 5 * BLOCK)]
    engine = {"dtype": "bfloat16", "max_num_batched_tokens": 190, "num_gpu_blocks_override": 64}
    run = runs.served(tmp_path, requests, enforce_eager=mode == "eager", **engine)
    runs.assert_findings(run.output)
    capacity.assert_fit_agrees(tmp_path, run)
    found = [errors(model, result) for result in run.results]
    assert_rounding(np.concatenate([each[-8:] for each in found]), slack=2)  # There are few.
    everything, selective = np.split(found[2], [CHOSEN * BLOCK])
    assert_rounding(np.concatenate([found[1], everything]))
    assert_rounding(selective, slack=2)  # Rounding also swaps a few blocks that score alike.
