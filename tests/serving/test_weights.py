"""The weights that `fit` gives a device: quantised, split, or with a layer that drafts."""

import json

import pytest

import sim_npu as npu
from sim_npu import cli
from sim_npu.serving import Architecture, fit
from sim_npu.serving.sizing.architecture import built_in

INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
ROWS = INT8 | {"strategy": "token", "dynamic": True}
GROUP = {"targets": ["Linear"], "weights": INT8, "input_activations": ROWS}
W8A8 = {"quant_method": "compressed-tensors", "format": "int-quantized", "ignore": ["lm_head"]}
W8A8 |= {"config_groups": {"group_0": GROUP}}


def weights(name, changes=(), **options):
    model = Architecture.from_json(built_in()[name] | dict(changes))
    return fit(model, npu.Device(), batch=1, context_len=128, **options).weight_bytes


def report(capsys, folder, *flags):
    one = "--tensor_parallel=1", "--batch=1", "--context_len=128"
    return cli.main(["fit", str(folder), *one, *flags, "--json"]), json.loads(
        capsys.readouterr().out
    )


def test_a_config_that_says_int8_is_sized_so():
    layers, ends = 64 * 5120 * (2 * 8192 + 2 * 1024 + 3 * 25600), 2 * 5120 * 151936
    got = weights("qwen3-32b", {"quantization_config": W8A8})
    assert got == pytest.approx(layers + 2 * ends, rel=2e-3)
    assert weights("qwen3-32b", {"quantization_config": W8A8}, quantization="none") > 1.8 * got


def test_int8_with_one_scale_has_the_same_size_and_a_note(capsys, tmp_path):
    group = GROUP | {"weights": {"num_bits": 8}, "input_activations": {"dynamic": True}}
    change = {"quantization_config": W8A8 | {"config_groups": {"group_0": group}}}
    (tmp_path / "config.json").write_text(json.dumps(built_in()["qwen3-8b"] | change))
    got = report(capsys, tmp_path)[1]
    assert got["rows"][0]["weight_bytes"] == weights("qwen3-8b", {"quantization_config": W8A8})
    assert '"channel"' in got["note"]


def test_a_description_beside_the_config_gives_each_matrix_its_own_type(capsys, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(built_in()["qwen3-30b-a3b"]))
    plain = report(capsys, tmp_path)[1]["rows"][0]["weight_bytes"]
    kinds = {}
    for at in range(48):
        kinds |= {f"model.layers.{at}.self_attn.{x}_proj.weight": "FLOAT" for x in "qkvo"}
        experts = "W4A8_DYNAMIC" if at >= 8 else "W8A8_DYNAMIC" if at else "FLOAT"
        parts = (f"model.layers.{at}.mlp.experts.0.{x}_proj.weight" for x in ("gate", "up", "down"))
        kinds |= dict.fromkeys(parts, experts)
    (tmp_path / "quant_model_description.json").write_text(json.dumps(kinds))
    for path in (tmp_path, tmp_path / "config.json"):
        got = report(capsys, path)[1]
        saved = 128 * 3 * 2048 * 768 * (40 * 1.5 + 7 * 1)
        assert plain - got["rows"][0]["weight_bytes"] == pytest.approx(saved, rel=0.01)
        assert got["quantization"] == "W4A8_DYNAMIC and W8A8_DYNAMIC"


def test_deepseek_v4s_description_has_names_of_its_own(tmp_path):
    names = ["attn.wq_a", "attn.wq_b", "attn.wkv", "attn.wo_b", "attn.indexer.wq_b"]
    names += [f"ffn.{mlp}.w{n}" for mlp in ("experts.0", "shared_experts") for n in (1, 2, 3)]
    kinds = {f"layers.{at}.{name}.weight": "W8A8_DYNAMIC" for at in range(43) for name in names}
    (tmp_path / "quant_model_description.json").write_text(json.dumps(kinds))
    (tmp_path / "config.json").write_text(json.dumps(built_in()["deepseek-v4-flash"]))
    got = fit(Architecture.load(tmp_path), npu.Device(), batch=1, context_len=64).weight_bytes
    assert got == weights("deepseek-v4-flash", quantization="w8a8") == pytest.approx(288e9, 0.01)


def test_a_method_that_is_refused_can_be_overridden(capsys, tmp_path):
    values = built_in()["qwen3-8b"] | {"quantization_config": {"quant_method": "awq", "bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(values))
    status, refused = report(capsys, tmp_path)
    assert status == 1 and "awq" in refused["error"]["message"]
    (row,) = report(capsys, tmp_path, "--quantization=w8a8")[1]["rows"]
    assert row["weight_bytes"] == weights("qwen3-8b", quantization="w8a8")


def test_fp8_is_sized_in_16_bits_and_says_so(capsys, tmp_path):
    values = built_in()["qwen3-8b"] | {"quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(values))
    got = report(capsys, tmp_path)[1]
    assert got["rows"][0]["weight_bytes"] == weights("qwen3-8b") and "FP8" in got["note"]


def test_the_layer_that_drafts_is_held_only_when_it_is_used():
    layer = weights("deepseek-v3") - weights("deepseek-v3", {"num_hidden_layers": 60})
    assert weights("deepseek-v3", draft_tokens=2) == weights("deepseek-v3") + layer
    assert weights("qwen3-8b", draft_tokens=2) == weights("qwen3-8b")


@pytest.mark.parametrize(
    ("name", "ways", "said"),
    [
        ("deepseek-v4-flash", 16, "8 groups of heads"),
        ("qwen3-next-80b-a3b", 32, "16 key heads of linear attention"),
    ],
)
def test_what_cannot_be_split_is_named(name, ways, said):
    got = fit(Architecture.load(name), npu.Device(), tensor_parallel=ways, batch=1, context_len=1)
    assert got.rule == "model.head-split" and said in got.reason


@pytest.mark.parametrize(
    ("name", "change", "operator"),
    [
        ("deepseek-v4-flash", {"head_dim": 256}, "SparseAttnSharedkv"),
        ("deepseek-v4-flash", {"index_head_dim": 64}, "QuantLightningIndexerV2"),
        ("qwen3-next-80b-a3b", {"linear_key_head_dim": 1024}, "RecurrentGatedDeltaRule"),
    ],
)
def test_each_kind_of_layer_is_put_to_the_gate(name, change, operator):
    model = Architecture.from_json(built_in()[name] | change)
    got = fit(model, npu.Device(), tensor_parallel=8, batch=1, context_len=128, quantization="w8a8")
    assert operator in got.reason and got.max_batch == 0


def test_qwen3_next_has_a_layer_that_drafts_though_its_config_names_none():
    name, layer = "qwen3-next-80b-a3b", 2 * 513 * 3 * 2048 * 512
    assert weights(name, draft_tokens=1) - weights(name) == pytest.approx(layer, rel=0.02)
    assert weights(name, {"num_nextn_predict_layers": 0}, draft_tokens=1) == weights(name)


@pytest.mark.parametrize("stem", ["model.layers.36", "mtp.layers.0", "mtp.0", None])
def test_the_layer_that_drafts_has_the_type_that_the_description_gives_it(stem):
    names = ["self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.down_proj"]
    kinds = {f"model.layers.{at}.{x}.weight": "W8A8_DYNAMIC" for at in range(36) for x in names}
    kinds |= {f"{stem}.{name}.weight": "FLOAT" for name in names if stem}
    change = {"num_nextn_predict_layers": 1, "quantization_config": kinds}
    added = weights("qwen3-8b", change, draft_tokens=1) - weights("qwen3-8b", change)
    layer = 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
    assert added == pytest.approx(layer * (2 if stem else 1), rel=3e-3)


def test_a_float32_checkpoint_is_served_in_16_bits():
    assert weights("qwen3-8b", {"torch_dtype": "float32"}) == weights("qwen3-8b")
