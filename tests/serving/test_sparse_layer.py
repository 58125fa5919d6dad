"""The layer with an indexer, from a DeepSeek-V3.2 checkpoint, against transformers."""

import numpy as np
import pytest

import sim_npu as npu
from sim_npu.serving import DeepseekAttention, ModelConfig, load_layer_weights, rope_tables

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
TOKENS, TOP_K = 24, 8


def test_every_step_matches_transformers(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 64, "q_lora_rank": 96, "vocab_size": 32}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "index_n_heads": 16}
    theirs = transformers.DeepseekV32Config(**sizes, **heads, num_hidden_layers=1, index_topk=TOP_K)
    model = transformers.AutoModelForCausalLM.from_config(theirs).eval().requires_grad_(False)
    attention, seen = model.model.layers[0].self_attn, {}
    for name, weight in attention.named_parameters():
        spread = (3 if "q_b" in name else 1) / weight.shape[-1] ** 0.5
        weight.uniform_(0.5, 1.5) if weight.ndim == 1 else weight.normal_(std=spread)
    attention.register_forward_hook(
        lambda _, __, given, out: seen.update(hidden=given["hidden_states"][0], want=out[0][0]),
        with_kwargs=True,
    )
    model(inputs_embeds=torch.randn(1, TOKENS, 256))
    model.save_pretrained(tmp_path)

    config, device = ModelConfig.from_json(theirs.to_dict()), npu.Device(sanitize="strict")
    assert DeepseekAttention.from_config(config, sparse=False).index_topk == 0
    assert "indexDown" not in load_layer_weights(tmp_path, config, sparse=False)
    op = npu.Operation(DeepseekAttention.from_config(config, "float16"), device)
    weights = load_layer_weights(tmp_path, config, dtype="float16")
    weights = {name: device.tensor(array) for name, array in weights.items()}
    pools = [device.empty(npu.TensorDesc("float16", (2, 128, 1, n))) for n in (512, 64, 128)]
    got = []
    for at, hidden in enumerate(seen["hidden"].half().numpy()):
        angles = rope_tables(config, np.array([at]), "float16")
        step = hidden[None], *angles, np.int32([128 + at]), np.int32([[1]]), np.int32([at + 1])
        got.append(op(*map(device.tensor, step), *pools, **weights)[0].numpy()[0])
    want = seen["want"].numpy()
    assert (np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)).max() < 2**-8
