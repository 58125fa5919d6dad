import numpy as np
import pytest

from sim_npu.serving import ModelConfig, rope_tables

DIMS = {
    "num_attention_heads": 8,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 163840,
}
YARN = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rope_theta": 5e4},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_scaling": YARN},
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "rope_theta": 5e4},
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}},
        {"rope_scaling": YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "attention_factor": 1.5}},
        {"rope_scaling": YARN | {"truncate": False}},
    ],
)
def test_tables_match_transformers(settings):
    from deepseek import modeling, torch

    config, positions = ModelConfig.from_json(DIMS | settings), np.array([0, 1, 77, 4095, 100000])
    rotary = modeling.DeepseekV3RotaryEmbedding(modeling.DeepseekV3Config(**DIMS, **settings))
    theirs = rotary(torch.zeros(1), torch.from_numpy(positions)[None])
    for got, want in zip(rope_tables(config, positions), theirs, strict=True):
        assert (got.shape, got.dtype) == ((5, 64), np.float32)
        # Their angles are float32, whose error grows with the position.
        assert (np.abs(got - want[0].numpy()) <= 2e-7 * (1 + positions[:, None])).all()


@pytest.mark.parametrize(
    ("rope", "says"), [({"type": "llama3"}, "got 'llama3'"), (YARN | {"factor": "x"}, "factor")]
)
def test_unknown_settings_are_refused(rope, says):
    with pytest.raises(ValueError, match=says):
        rope_tables(ModelConfig.from_json(DIMS | {"rope_scaling": rope}), [0])
