"""What `fit` makes of each family's config, against the models that `transformers` builds."""

import json
import random

import pytest

import sim_npu as npu
from sim_npu import cli
from sim_npu.serving import Architecture, DeepseekAttention, ModelConfig, fit
from sim_npu.serving.sizing.architecture import built_in
from sim_npu.serving.sizing.families import FAMILIES
from sim_npu.serving.sizing.families.towers import TOWERS
from sim_npu.serving.sizing.parts import Delta

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

LAYERS = {"num_hidden_layers": 6}
CHANGES = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "glm_moe_dsa": {"index_topk_freq": 4},
    "ministral": {"head_dim": 128},
    "minimax_m3_vl": {
        "layer_types": ["full_attention", *["minimax_m3_sparse"] * 5],
        "mlp_layer_types": ["dense", *["sparse"] * 5],
    },
    "qwen2_moe": {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
}
KINDS = sorted(kind for kind in FAMILIES | TOWERS if kind in transformers.CONFIG_MAPPING)


def config_of(kind):
    """Its default sizes, which are mostly a published model's, with fewer layers."""
    own, parts = LAYERS | CHANGES.get(kind, {}), transformers.CONFIG_MAPPING[kind].sub_configs
    if "text_config" not in parts:
        return transformers.AutoConfig.for_model(kind, **own)
    depth = "depth" if "qwen" in kind or "glm" in kind else "num_hidden_layers"
    vision = {depth: 3} | ({"vision_use_head": False} if kind == "gemma3" else {})
    return transformers.AutoConfig.for_model(kind, text_config=own, vision_config=vision)


def parameters(config):
    sees = getattr(config, "vision_config", None)
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        return kind.from_config(config).num_parameters()


def sized(values, **options):
    options = {"batch": 1, "context_len": 4096} | options
    return fit(Architecture.from_json(values), npu.Device("A3"), **options)


def saved(config):
    return json.loads(config.to_json_string())


def refusal(values, capsys, folder, *flags):
    (folder / "config.json").write_text(json.dumps(values))
    assert cli.main(["fit", str(folder), "--json", *flags]) == 2
    return json.loads(capsys.readouterr().out)["error"]["message"]


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_those_that_transformers_builds(kind):
    config = config_of(kind)
    got = sized(saved(config))
    assert got.weight_bytes == pytest.approx(2 * parameters(config), rel=5e-4)
    assert got.rule in (None, "memory.capacity"), got.reason


@pytest.mark.parametrize(
    ("name", "billions"),
    {
        "deepseek-v3": 671,
        "deepseek-v3.2": 671.9,
        "deepseek-v4-flash": 284.3,
        "deepseek-v2-lite": 15.7,
        "kimi-k2": 1026,
        "glm-4.5": 352.8,
        "glm-5.1": 743.9,
        "llama-3.1-8b": 8.03,
        "llama-3.1-70b": 70.55,
        "qwen3-8b": 8.19,
        "qwen3-32b": 32.76,
        "qwen3-30b-a3b": 30.53,
        "qwen3-235b-a22b": 235.1,
        "qwen3-next-80b-a3b": 79.67,
    }.items(),
)
def test_named_models_have_their_published_sizes(name, billions):
    assert sized(built_in()[name]).weight_bytes == pytest.approx(2e9 * billions, rel=1e-3)


@pytest.mark.parametrize("int8", [False, True])
def test_kimi_k3_has_the_weights_of_its_checkpoint(tmp_path, int8):
    from safetensors.torch import load_file

    from tests.engine import kimi

    kimi.save(tmp_path, int8_experts=int8)
    for change in [lambda _: None] + [kimi.add_indexer] * (not int8):
        change(tmp_path)
        held = sum(each.nbytes for each in load_file(tmp_path / "model.safetensors").values())
        got = fit(Architecture.load(tmp_path), npu.Device("A3"), batch=1, context_len=64)
        assert got.accepted and got.weight_bytes == pytest.approx(held, rel=3e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_key_is_named_or_changes_nothing(kind):
    """Unless `transformers` too reads its absence as meaning something else."""
    whole = saved(config_of(kind))
    model, text = Architecture.from_json(whole), whole.get("text_config", whole)
    meaningful = {"tie_word_embeddings", "num_nextn_predict_layers", "sliding_window", "head_dim"}
    meaningful |= {"decoder_sparse_step", "mlp_only_layers", "mlp_layer_types", "layer_types"}
    meaningful |= {"index_topk_freq", *["num_key_value_heads"] * (kind == "llama")}
    for key in text.keys() - meaningful - {"model_type"}:
        value = text.pop(key)
        try:
            assert Architecture.from_json(whole).layers == model.layers, key
        except ValueError as error:
            assert "lacks" in str(error), key
        text[key] = value


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *(("deepseek-v3", key) for key in ("num_hidden_layers", "vocab_size", "q_lora_rank")),
        *(("deepseek-v3", key) for key in ("n_shared_experts", "first_k_dense_replace")),
        *(("qwen3-8b", key) for key in ("head_dim", "num_key_value_heads", "model_type")),
        ("deepseek-v3.2", "index_n_heads"),
        ("deepseek-v4-flash", "compress_ratios"),
        ("qwen3-next-80b-a3b", "full_attention_interval"),
    ],
)
def test_a_size_is_never_guessed(name, key, capsys, tmp_path):
    values = {each: value for each, value in built_in()[name].items() if each != key}
    assert f"lacks {key}. Pass the model's whole" in refusal(values, capsys, tmp_path)


def test_a_model_of_experts_alone_needs_no_dense_width():
    whole = built_in()["qwen3-30b-a3b"]
    assert sized(whole | {"intermediate_size": None}).weight_bytes == sized(whole).weight_bytes


def test_more_heads_than_channels_are_refused(capsys, tmp_path):
    said = refusal(built_in()["llama-3.1-8b"] | {"hidden_size": 16}, capsys, tmp_path)
    assert "expected hidden_size to be no less than the 32 heads" in said


def test_any_wrong_value_gets_a_message():
    rng, wrong = (
        random.Random(0),
        [0, -1, 1, 3, 2.5, "8", True, [], [1], ["x"], {}, {"a": 1}, 2**40],
    )
    wholes = [saved(config_of(kind)) for kind in TOWERS if kind in KINDS] + [*built_in().values()]
    for _ in range(120):
        values = json.loads(json.dumps(rng.choice(wholes)))
        part = values.get(rng.choice(["text_config", "vision_config", ""]), values)
        part[rng.choice(sorted(part))] = rng.choice(wrong)
        try:
            assert sized(values, context_len=128).weight_bytes > 0
        except (ValueError, npu.UnsupportedError) as error:
            assert any(word in str(error) for word in ("lacks", "expected", "not modelled"))


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "longcat_flash"},
        {"model_type": "mistral4", "rope_parameters": {"llama_4_scaling_beta": 0.1}},
        {"layer_types": ["mamba"] * 61},
    ],
)
def test_other_attention_is_refused_by_name(change):
    values = built_in()["deepseek-v3"] | change
    with pytest.raises(npu.UnsupportedError, match=values["model_type"]):
        DeepseekAttention.from_config(ModelConfig.from_json(values))
    with pytest.raises(npu.UnsupportedError, match=values["model_type"]):
        Architecture.from_json(values)


def test_vllm_keeps_keys_for_an_indexer_that_only_transformers_shares():
    whole = built_in()["glm-5.1"]
    own, shared = sized(whole), sized(whole | {"index_topk_pattern": "FS" * 39})
    listed = sized(whole | {"indexer_types": ["full", "shared"] * 39})
    assert listed.weight_bytes == shared.weight_bytes < own.weight_bytes
    assert shared.cache_bytes < listed.cache_bytes == own.cache_bytes


def test_an_unknown_tower_is_refused_unless_it_is_left_out():
    text = built_in()["qwen3-8b"]
    values = {"model_type": "internvl_chat", "llm_config": text, "vision_config": {"depth": 2}}
    with pytest.raises(npu.UnsupportedError, match=r"internvl_chat.*--language_model_only"):
        sized(values)
    assert sized(values, language_model_only=True).weight_bytes == sized(text).weight_bytes


def test_the_whole_models_dtype_outranks_its_language_parts():
    text = built_in()["qwen3-8b"] | {"dtype": "float16"}
    assert Architecture.from_json({"text_config": text}).dtype == "float16"
    assert (
        Architecture.from_json({"text_config": text, "torch_dtype": "bfloat16"}).dtype == "bfloat16"
    )


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 2}),
        ("qwen2", {"use_sliding_window": False, "sliding_window": 64, "max_window_layers": 2}),
        ("gemma2", {"sliding_window": 64}),
        ("gemma3_text", {"sliding_window": 64, "sliding_window_pattern": 3}),
        ("gpt_oss", {"sliding_window": 64}),
        ("qwen3_next", {"full_attention_interval": 3}),
    ],
)
def test_a_config_without_a_list_of_layers_means_what_transformers_takes_it_to(kind, values):
    listed = saved(transformers.AutoConfig.for_model(kind, **LAYERS, **values))
    mixers = [
        x.mixer for x in Architecture.from_json(listed | values | {"layer_types": None}).layers
    ]
    kinds = [
        "linear" if isinstance(m, Delta) else "sliding" if m.window else "full" for m in mixers
    ]
    assert [f"{each}_attention" for each in kinds] == listed["layer_types"]


@pytest.mark.parametrize(
    "own", [{}, {"head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 16}]
)
def test_gemma_3_is_read_as_it_is_published(own):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240} | own
    text |= {"num_hidden_layers": 12, "sliding_window": 1024}
    whole = saved(transformers.Gemma3Config(text_config=dict(text)))
    assert sized(whole | {"text_config": text}) == sized(whole)
    with pytest.raises(ValueError, match=r"lacks .*vocab_size"):
        Architecture.from_json(text)


def test_attention_without_its_gate_has_fewer_weights():
    whole = built_in()["qwen3-next-80b-a3b"]
    fewer = sized(whole).weight_bytes - sized(whole | {"attn_output_gate": False}).weight_bytes
    assert fewer == 12 * 2048 * 16 * 256 * 2


@pytest.mark.parametrize(
    ("change", "longest"),
    [
        ({}, 40960),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 81920),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, 40960),
        ({"max_position_embeddings": None, "model_max_length": 1000}, 1000),
    ],
)
def test_a_context_past_the_models_own_has_a_note(change, longest):
    values = built_in()["qwen3-8b"] | change
    assert sized(values, context_len=longest).note is None
    assert f"allows {longest} tokens" in sized(values, context_len=longest + 1).note
