import json
import random
import time

import pytest

from sim_npu.errors import UnsupportedError
from sim_npu.files import quantization
from sim_npu.files.quantization import patterns, read, uniform

DESCRIPTION = "quant_model_description.json"
Q, OUT = "layers.0.self_attn.q_proj", "layers.0.self_attn.o_proj"
EXPERT = "layers.3.mlp.experts.0.gate_proj", "layers.3.block_sparse_moe.experts.0.w1"
EXPERT += ("layers.3.ffn.experts.0.w1",)
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
BY_TOKEN = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
BY_TENSOR = {"num_bits": 8, "type": "int", "strategy": "tensor"}


@pytest.fixture
def described(tmp_path):
    def described(entries, config=None, name=DESCRIPTION):
        (tmp_path / name).write_text(json.dumps(entries))
        return read(config or {}, tmp_path)

    return described


def group(*targets, bits=8, rows=BY_TOKEN, **weights):
    weights = {"num_bits": bits, "type": "int", "strategy": "channel", "symmetric": True} | weights
    return {"targets": list(targets or ["Linear"]), "weights": weights, "input_activations": rows}


def compressed(*groups, **others):
    groups = {f"group_{at}": each for at, each in enumerate(groups)}
    values = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    return {"quantization_config": values | {"config_groups": groups} | others}


def kind(found, *names):
    return (scheme := found.scheme(*names)) and scheme.name


def test_a_plain_checkpoint(tmp_path):
    for found in read({}, None), read({"quantization_config": None}, tmp_path), uniform("none"):
        assert (found.name, found.note, found.scheme(Q)) == ("none", "", None)
        assert not found.int8_cache(0)


def test_the_flag():
    assert [uniform("w8a8").scheme(*names).bits for names in ([Q], EXPERT)] == [8, 8]
    shared = ["layers.3.mlp.shared_experts.up_proj"]
    assert [uniform("w4a8").scheme(*names).bits for names in ([Q], shared, EXPERT)] == [8, 8, 4]
    assert uniform("w4a8").name == "W4A8_DYNAMIC and W8A8_DYNAMIC"
    with pytest.raises(ValueError, match="none, w8a8, w4a8, got 'fp8'"):
        uniform("fp8")


@pytest.mark.parametrize(
    ("name", "rows", "columns", "held"),
    [
        ("W8A8", 2048, 256, 540_163),
        ("W8A8_MIX", 256, 1536, 416_259),
        ("W8A8_DYNAMIC", 256, 1024, 270_336),
        ("W8A16", 1024, 256, 263_168),
        ("W4A8_DYNAMIC", 512, 256, 70_656),
        ("W4A4_DYNAMIC", 256, 1536, 208_896),
        ("W4A4_FLATQUANT_DYNAMIC", 1024, 256, 137_220),
    ],
)
def test_bytes_are_what_the_engine_holds(described, name, rows, columns, held):
    """Measured on vLLM-Ascend 0.35 after loading. A matrix's few scalars are not counted."""
    scheme = described({f"model.{Q}.weight": name}).scheme(Q)
    assert held - 4 <= scheme.nbytes(rows, columns) <= held
    assert (scheme.bits, scheme.int8_rows) == (int(name[1]), "A16" not in name)


def test_bytes_of_static_compressed_tensors_are_what_the_engine_holds():
    assert read(compressed(group(rows=BY_TENSOR)), None).scheme(Q).nbytes(256, 1536) == 413_187 - 3


def test_bytes_of_experts_are_what_the_engine_holds(described):
    """Measured likewise, for 8 experts of 256 by 128."""
    shapes = {"gate_proj": (256, 128), "up_proj": (256, 128), "down_proj": (128, 256)}
    shapes = {f"layers.3.mlp.experts.0.{leaf}": shape for leaf, shape in shapes.items()}
    by_group = group(bits=4, rows=None, strategy="group", group_size=32)
    for found, held in [
        (described({f"{name}.weight": "W8A8_DYNAMIC" for name in shapes}), 811_040),
        (described({f"{name}.weight": "W4A8_DYNAMIC" for name in shapes}), 458_784),
        (read(compressed(group(bits=4)), None), 442_368),
        (read(compressed(by_group, format="pack-quantized"), None), 491_648),
    ]:
        ours = 8 * sum(found.scheme(name).nbytes(*shape) for name, shape in shapes.items())
        assert held - 128 <= ours <= held


@pytest.mark.parametrize("seed", range(20))
def test_each_matrix_gets_its_own_type_however_it_is_spelled(described, seed):
    draw = random.Random(seed)
    prefix = draw.choice(["", "model.", "model.language_model.", "language_model.model.", "llm."])
    entries, wanted = {}, {}
    for at in range(12):
        expert = tuple(name.replace("3", str(at)) for name in EXPERT)
        stacked = [f"layers.{at}.mlp.experts{end}" for end in (".gate_up_proj", ".gate_proj", "")]
        key = draw.choice([f"{name}.weight" for name in expert] + stacked)
        wanted[expert] = entries[prefix + key] = draw.choice(["W4A8_DYNAMIC", "W8A8_DYNAMIC"])
        leaf = draw.choice(["k_proj.weight", "qkv_proj.weight", "k_proj.weight_packed"])
        own = f"layers.{at}.self_attn."
        entries[prefix + own + leaf] = draw.choice(["FLOAT", "W8A8", "W8A16"])
        wanted[(own + "k_proj",)] = entries[prefix + own + leaf]
        for other in "mtp.", "model.mtp.", "vision_tower.encoder.", "audio_tower.":
            entries[f"{other}{own}k_proj.weight"] = "W8A8_MIX"
    found = described(dict(draw.sample(sorted(entries.items()), len(entries))))
    assert {names: kind(found, *names) or "FLOAT" for names in wanted} == wanted


def test_heads_towers_and_missing_entries(described):
    entries = {"model.visual.blocks.0.attn.qkv.weight": "W8A8", f"mtp.{Q}.weight": "W8A8"}
    found = described(entries | {"version": "1.0.0", "optional": {}, "group_size": 0})
    assert (found.name, kind(found, "visual.blocks.0.attn.qkv")) == ("W8A8", "W8A8")
    assert found.scheme("lm_head", "head") is None and hash(found)
    with pytest.raises(ValueError, match=f"{DESCRIPTION}: has no entry for {Q}"):
        found.scheme(Q)
    for head in "head.weight", "language_model.lm_head.weight":
        assert kind(described({head: "W8A16"}), "lm_head", "head") == "W8A16"


def test_where_a_description_may_be(described, tmp_path):
    entries = {f"model.{Q}.weight": "W8A8"}
    assert kind(read({"quantization_config": entries}, None), Q) == "W8A8"
    for config in {"quantization_config": {"quant_method": "ascend"}}, {"quantize": "w8a8"}:
        with pytest.raises(ValueError, match=f"config.json: .* no {DESCRIPTION}"):
            read(config, tmp_path)
    found = described(entries, name="quant_model_description_w8a8.json")
    assert kind(found, Q) == "W8A8" and "renamed" in found.note
    with pytest.raises(ValueError, match="has both"):
        described(entries, name="quant_model_description_w8a16.json")
    assert described(entries, {"expert_dtype": "fp4"}).note == ""
    found = described(entries, {"quantization_config": FP8})
    assert kind(found, Q) == "W8A8" and "The config says fp8" in found.note


def test_caches(described):
    scales = ["model.layers.1", "model.layers.10", "mtp.layers.0"]
    entries = {f"{layer}.self_attn.k_proj.kv_cache_scale": "C8" for layer in scales}
    entries[f"model.{Q}.weight"] = "FLOAT"
    found = described(entries | {"kv_cache_type": "C8"})
    assert found.name == "none" and [*filter(found.int8_cache, range(12))] == [1, 10]
    found = described(entries | {"fa_quant_type": "FAKQuant"})
    assert not found.int8_cache(1) and "FAKQuant" in found.note
    found = read(compressed(group(), kv_cache_scheme=BY_TENSOR), None)
    assert not found.int8_cache(1) and "kv_cache_scheme" in found.note


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({f"{Q}.weight": "W8A8_MXFP8"}, "ModelSlim's W8A8_MXFP8"),
        ({f"{Q}.weight": "W4A16"}, "W4A16 outside routed experts"),
        ({f"{Q}.weight": "FLOAT", f"{EXPERT[0]}.weight": "W8A8"}, "W8A8 in routed experts"),
        ({f"{Q}.weight": "W4A8_DYNAMIC", "group_size": 256}, "W4A8_DYNAMIC in groups of 256"),
    ],
)
def test_descriptions_that_do_not_load(described, entries, message):
    with pytest.raises(UnsupportedError, match=f"{message}.* --quantization=w8a8"):
        found = described(entries)
        found.scheme(Q), found.scheme(*EXPERT)


def test_compressed_tensors_groups():
    groups = group(), group("re:.*experts", bits=4), group(f"model.{OUT}", rows=BY_TENSOR)
    ignore = ["re:.*mlp.gate$", "model.layers.1.self_attn.q_proj", "re:visual.*"]
    config = compressed(*groups, ignore=ignore)
    for each in config, {"text_config": config}, {"compression_config": [*config.values()][-1]}:
        found = read(each, None)
        assert found.name == "W4A8_DYNAMIC, W8A8 and W8A8_DYNAMIC" and hash(found)
        assert [kind(found, name) for name in (Q, OUT)] == ["W8A8_DYNAMIC", "W8A8"]
        assert kind(found, *EXPERT) == "W4A8_DYNAMIC"
        assert kind(found, "layers.0.mlp.gate_proj") == "W8A8_DYNAMIC"
        for name in "layers.1.self_attn.q_proj", "lm_head", "visual.blocks.0.attn.qkv":
            assert found.scheme(name) is None
    assert read(compressed(group("re:.*o_proj")), None).scheme(Q) is None


def test_all_but_the_experts_are_ignored():
    weights = group(bits=4, rows=None, strategy="group", group_size=128)
    for pattern in r"re:^(?!.*mlp\.experts).*", r"re:^(?!.*block_sparse_moe\.experts)", "re:.*attn":
        found = read(compressed(weights, format="pack-quantized", ignore=[pattern]), None)
        assert found.scheme(Q) is None and found.scheme(*EXPERT).group == 128
    assert '"group_size": 128' in found.note


@pytest.mark.parametrize(
    "config",
    [
        {"quantization_config": FP8},
        {"text_config": {"quantization_config": FP8}},
        {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}},
        {"expert_dtype": "fp4"},
        compressed(group(type="float"), format="float-quantized"),
    ],
)
def test_fp8_is_sized_in_16_bits(config):
    found = read(config, None)
    assert found.scheme(Q) is None and "16 bits. Pass --quantization=w8a8" in found.note


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *[
            ({"quantization_config": {"quant_method": method}}, method)
            for method in ("awq", "gptq", "bitsandbytes", "mxfp4", "mxfp8", "another")
        ],
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization_config": {"quantization": {"quant_algo": "NVFP4"}}}, "modelopt NVFP4"),
        ({"quantization_config": {"bits": 4}}, "no name"),
        (compressed(group(bits=4)), "W4A8 outside routed experts"),
        (compressed(group(bits=4, rows=None, strategy="group", group_size=32)), "W4A16 outside"),
        (compressed(group(rows=None)), "int8 by channel; activations: 16 bits"),
        (compressed(group(), format="pack-quantized"), "pack-quantized"),
        (compressed(group(rows=BY_TOKEN | {"symmetric": False})), "asymmetric dynamic int8"),
        (compressed(group(bits=4, type="float", strategy="tensor_group")), "float4"),
        (compressed(group(type="float", strategy="group", group_size=32)), "float8 by group"),
    ],
)
def test_methods_that_do_not_load(config, message):
    with pytest.raises(UnsupportedError, match=f"{message}.* --quantization=w8a8"):
        read(config, None).scheme(Q)


def test_a_method_in_a_file_of_its_own(described):
    with pytest.raises(UnsupportedError, match="modelopt NVFP4"):
        described({"quantization": {"quant_algo": "NVFP4"}}, name="hf_quant_config.json")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": "w8a8"}, "quantization_config to be a JSON object"),
        (compressed(config_groups=[1]), "config_groups to be an object"),
        (compressed(group() | {"targets": "Linear"}), "targets to be a list"),
        (compressed(group(), ignore=[1]), "ignore to be a list"),
        (compressed(group(bits="8")), "num_bits to be a positive number"),
        (compressed(group(bits=4, rows=None, strategy="group")), "group_size to be a positive"),
        (compressed(group("re:(")), "is not valid"),
        (compressed(group("re:((a{999}){999}){999}")), "is too large"),
    ],
)
def test_malformed_configs(config, message):
    with pytest.raises(ValueError, match=f"^config.json: .*{message}"):
        read(config, None)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([], "an object such as"),
        ({"version": "1.0.0"}, "an object such as"),
        ({"head.weight": ["W8A8"]}, "head.weight to be a type such as"),
        ({"head.weight": "float"}, "head.weight to be a type such as"),
        ({"head.weight": "W8A8", "group_size": "64"}, "group_size to be a positive number"),
    ],
)
def test_malformed_descriptions(described, entries, message):
    with pytest.raises(ValueError, match=f"{DESCRIPTION}: expected {message}"):
        described(entries)


def test_a_description_has_a_limit(described, monkeypatch):
    monkeypatch.setattr(quantization, "_LARGEST_DESCRIPTION", 10)
    with pytest.raises(ValueError, match="at most 10 bytes"):
        described({"head.weight": "W8A8"})


def test_an_expression_cannot_hang(monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.2)
    found = read(compressed(group(), ignore=[r"re:(.|..|.)*(.|.)*\1\2\d{3}"]), None)
    with pytest.raises(ValueError, match="takes too long to match"):
        found.scheme(*EXPERT)


def test_a_large_description_is_quick(described):
    names = [f"layers.{at}.mlp.experts.{e}.up_proj" for at in range(60) for e in range(1000)]
    start = time.process_time()
    found = described({f"language_model.model.{name}.weight": "W8A8_DYNAMIC" for name in names})
    assert all(found.scheme(name) for name in names[:3000])
    assert time.process_time() - start < 2
