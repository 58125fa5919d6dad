"""The whole layer as one graph, against transformers, from weights saved as a checkpoint."""

import dataclasses
import functools
import json

import deepseek
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import sim_npu as npu
from sim_npu import cli, testing
from sim_npu.bench import layer as bench
from sim_npu.bench.harness import Launcher
from sim_npu.serving import (
    DeepseekAttention,
    ModelConfig,
    PageAllocator,
    load_layer_weights,
    rope_tables,
)

PREFIX = "model.layers.3.self_attn."
CACHED, STEPS = {"crosses a page": 120, "starts empty": 0}, 16


@functools.cache
def model(rank):
    layer = deepseek.Layer(q_lora_rank=rank, yarn=True)
    weights = {PREFIX + k: v.float().numpy() for k, v in layer.module.state_dict().items()}
    return layer, ModelConfig.from_json(layer.module.config.to_dict()), weights


def sharded(folder, weights):
    """The layer over two shards, in an index that also names a shard which is absent."""
    shards = {name: f"{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({k: v for k, v in weights.items() if shards[k] == shard}, folder / shard)
    index = {"weight_map": shards | {"lm_head.weight": "absent.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def decode(operator, config, weights, hidden, seen):
    """The outputs `[sequence, step, hidden_size]`, over pools that hold only the prompts."""
    device, pages = npu.Device(sanitize="strict"), PageAllocator(4)
    pools = [device.empty(npu.TensorDesc("float16", (4, 128, 1, width))) for width in (512, 64)]
    for (name, count), capture in zip(CACHED.items(), seen, strict=True):
        slots = pages.allocate(name, count)
        if count:
            rows = (x[:count, None].astype(np.float16) for x in (capture.latent, capture.key_rope))
            store = npu.Operation(npu.ops.ReshapeAndCache(), device)
            store(*map(device.tensor, rows), *pools, device.tensor(slots))
    op, outputs = npu.Operation(operator, device), []
    weights = {name: device.tensor(array) for name, array in weights.items()}
    for _ in range(STEPS):
        slots = np.concatenate([pages.append(name, 1) for name in CACHED])
        lengths = pages.lengths(list(CACHED))
        states = np.float16([x[length - 1] for x, length in zip(hidden, lengths, strict=True)])
        step = states, *rope_tables(config, lengths - 1, "float16"), slots
        tensors = map(device.tensor, (*step, pages.block_tables(list(CACHED))))
        (output,) = op(*tensors, npu.host_tensor(lengths), *pools, **weights)
        outputs.append(output.numpy())
    assert not device.findings
    return np.stack(outputs, 1)


@pytest.mark.parametrize("rank", [96, None])
def test_16_steps_match_transformers_and_survive_saving(rank, tmp_path):
    layer, config, stored = model(rank)
    weights = load_layer_weights(sharded(tmp_path, stored), config, 3, dtype="float16")
    rng = np.random.default_rng(0)
    hidden = [rng.standard_normal((n + STEPS, 256)).astype(np.float16) for n in CACHED.values()]
    seen = [layer.forward(x) for x in hidden]
    params = DeepseekAttention.from_config(config, "float16")
    got = decode(params, config, weights, hidden, seen)
    expected = np.stack([capture.output[-STEPS:] for capture in seen])
    error = np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert error.max() < 2**-8

    npu.save_graph(tmp_path / "layer.json", params.graph())
    again = decode(npu.load_graph(tmp_path / "layer.json"), config, weights, hidden, seen)
    assert again.tobytes() == got.tobytes()


def test_one_file_in_bfloat16_gives_what_the_shards_give(tmp_path):
    _, config, stored = model(96)
    expected = load_layer_weights(sharded(tmp_path, stored), config, 3)
    save_file({k: v.astype(ml_dtypes.bfloat16) for k, v in stored.items()}, tmp_path / "one")
    got = load_layer_weights(tmp_path / "one", config, 3)
    assert {k: v.shape for k, v in got.items()} == DeepseekAttention.from_config(
        config
    ).weight_shapes()
    assert all(got[name].tobytes() == expected[name].tobytes() for name in expected)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("o_proj.weight", None, "lacks 'model.layers.3.self_attn.o_proj.weight'"),
        ("o_proj.weight", np.ones((256, 2048), ml_dtypes.float8_e4m3fn), "F8_E4M3. Dequantise"),
        ("o_proj.weight_scale_inv", np.ones((2, 16), np.float32), "quantised in blocks"),
        ("o_proj.bias", np.ones(256, np.float32), "without biases"),
        ("kv_a_layernorm.weight", np.ones(511, np.float32), r"\[512\] by the config"),
        ("kv_a_layernorm.weight", np.full(512, 1e5, np.float32), "latentGain to fit float16"),
    ],
)
def test_an_unusable_checkpoint_is_refused(name, value, message, tmp_path):
    _, config, stored = model(96)
    changed = {k: v for k, v in (stored | {PREFIX + name: value}).items() if v is not None}
    save_file(changed, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load_layer_weights(tmp_path, config, 3, dtype="float16")


def test_damaged_files_are_refused(tmp_path):
    _, config, _ = model(96)
    with pytest.raises(FileNotFoundError, match="found none"):
        load_layer_weights(tmp_path, config)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match="cannot read it"):
        load_layer_weights(tmp_path, config)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b"}}')
    with pytest.raises(ValueError, match="a file in its folder"):
        load_layer_weights(tmp_path, config)


def test_a_layer_that_the_device_cannot_run_is_refused():
    with pytest.raises(ValueError, match=r"got \(256, 64\)"):
        DeepseekAttention.from_config(dataclasses.replace(model(96)[1], kv_lora_rank=256))
    for values, rule in ({"q_lora_rank": -1}, "deepseek.sizes"), ({"dtype": 0}, "deepseek.dtype"):
        with pytest.raises(npu.LaunchError) as refusal:
            npu.Operation(DeepseekAttention(**values), npu.Device())
        assert refusal.value.rule == rule


def test_the_command_takes_every_size_from_a_config(tmp_path, capsys):
    layer, config, _ = model(None)
    layer.module.config.save_pretrained(tmp_path)
    flags = "--op=DeepseekAttention", f"--model_config={tmp_path}", "--repeats=1", "--json"
    assert cli.main(["run", *flags, "--dtype=float16"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["params"] == DeepseekAttention.from_config(config).to_json()


def test_the_benchmarks_contenders_compute_the_same_layer():
    params = DeepseekAttention(hidden_size=256)
    ours = Launcher(params, npu.Device(sanitize="strict"), "float16", lengths=[130, 130])
    got, peer = ours()[0].numpy(), bench.transformers_layer(params, ours.inputs)
    assert bench.nodes_singly(params, ours)().numpy().tobytes() == got.tobytes()
    for expected in (peer(), peer(), *testing.reference(params, ours.inputs)):
        assert np.linalg.norm(got - expected) < 2**-8 * np.linalg.norm(np.float64(expected))
