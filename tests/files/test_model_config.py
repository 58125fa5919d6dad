import copy
import json

import pytest

from sim_npu.files.model_config import ModelConfig

DIMS = {
    "num_attention_heads": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "q_lora_rank": None,
}
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0}


@pytest.mark.parametrize(
    "rope",
    [
        None,
        YARN,
        YARN | {"mscale_all_dim": 1.0},
        YARN | {"mscale_all_dim": 0.707},
        YARN | {"mscale_all_dim": 1.0, "factor": 1},
        {"rope_type": "default", "factor": 40, "mscale_all_dim": 1.0},
    ],
)
def test_the_scale_is_that_of_transformers(tmp_path, rope):
    torch = pytest.importorskip("torch")
    deepseek = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    older = DIMS | {"rope_scaling": rope}
    config = deepseek.DeepseekV3Config(**copy.deepcopy(older))
    with torch.device("meta"):
        scaling = deepseek.DeepseekV3Attention(config, 0).scaling
    config.save_pretrained(tmp_path)
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
    for model in (
        ModelConfig.load(tmp_path),
        ModelConfig.from_json(older),
        ModelConfig.from_json({"num_attention_heads": 3, "text_config": older}),
    ):
        assert model.softmax_scale == pytest.approx(scaling, rel=1e-14)
        assert (model.num_attention_heads, model.q_lora_rank) == (16, None)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([], "JSON object"),
        ({"num_attention_heads": 32}, "lacks kv_lora_rank"),
        (DIMS | {"v_head_dim": "128"}, "v_head_dim to be a positive number"),
        (DIMS | {"v_head_dim": 1.5}, "whole number"),
        (DIMS | {"rope_scaling": {"type": "yarn", "mscale_all_dim": 1}}, "factor"),
    ],
)
def test_a_bad_config_names_the_key(values, message):
    with pytest.raises(ValueError, match=message):
        ModelConfig.from_json(values)
