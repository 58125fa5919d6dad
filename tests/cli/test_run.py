import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from absl import flags

from sim_npu import ops, testing
from sim_npu.cli import arguments, host_memory
from sim_npu.cli.commands.run import command as run
from sim_npu.cli.commands.run import workload
from sim_npu.files.tensors import load_tensors, save_tensors

MLA = ops.MultiLatentAttention
DECODE = MLA(**MLA.modes["decode"])
SMALL = ("run", "--mode=decode")


def resolve(*argv):
    values = flags.FlagValues()
    run.define_flags(values)
    config = run.RunConfig.from_arguments(arguments.parse(values, argv))
    return workload.params_of(config), workload.build_sizes(config.sizes, config.seed)


def test_presets():
    assert resolve() == resolve("--preset=deepseek-v3")
    for name, heads, mscale in [("deepseek-v3", 128, 1), ("deepseek-v2-lite", 16, 0.707)]:
        params, _ = resolve(f"--preset={name}")
        assert params.head_num == heads
        assert params.qk_scale == pytest.approx((1 + 0.1 * mscale * math.log(40)) ** 2 / 192**0.5)
    for name, path in arguments.presets().items():
        assert resolve(f"--preset={name}") == resolve(f"--flagfile={path}")
    lengths = resolve("--preset=ragged-serving", "--batch=4000")[1]["lengths"]
    assert (np.median(lengths), max(lengths)) == (pytest.approx(900, rel=0.1), 8192)


def test_later_flags_override_a_preset():
    params, sizes = resolve("--preset=ragged-serving", '--param={"headNum": 32}', "--lengths=5,6")
    assert (params.head_num, sizes["lengths"]) == (32, [5, 6])
    assert resolve("--batch", "2", "--context-len=7")[1] == {"lengths": [7, 7]}
    assert resolve("--mode=prefill", "--heads=8")[0].kv_head_num == 8


def test_heads_reach_an_operator_that_names_them_as_aclnn_does():
    fused = "--op=FusedInferAttentionScore"
    assert resolve(fused, "--heads=64", "--tensor_parallel=2")[0].num_heads == 32
    prefill, _ = resolve(fused, "--mode=prefill", "--heads=8")
    assert (prefill.num_heads, prefill.kv_heads) == (8, 8)


def test_param_starts_from_the_defaults_only_with_op_or_inputs():
    for flag in ("--op=MultiLatentAttentionOperation", "--inputs=x.npz"):
        assert resolve(flag, "--param=headNum=8")[0] == MLA(head_num=8)
        assert resolve(flag)[0] == DECODE
    assert resolve("--param=headNum=8")[0].kv_head_num == 1


def test_model_config(tmp_path):
    dims = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192}
    path = tmp_path / "config.json"
    path.write_text(json.dumps(dims | {"num_attention_heads": 64, "v_head_dim": 256}))
    params, _ = resolve(f"--model_config={path}", "--tensor_parallel=4")
    assert (params.head_num, params.kv_head_num, params.qk_scale) == (16, 1, 1 / 16)
    assert resolve("--heads=8", f"--model_config={path}")[0].head_num == 8
    fused, _ = resolve("--op=FusedInferAttentionScore", f"--model_config={path}")
    assert (fused.num_heads, fused.scale) == (64, 1 / 16)


@pytest.mark.parametrize("operator", ops.operators())
def test_every_operator_runs(cli, operator):
    outcome = cli("run", f"--op={operator.__name__}", "--json")
    assert outcome.status == 0, outcome.err
    assert outcome.json["checks"]


def test_the_text_report(cli):
    outcome = cli(*SMALL)
    assert (outcome.status, outcome.err) == (0, "")
    for part in ("[3, 16, 512]", "cache_mode=krope_ctkv", "passed", "Compile", "GFLOP/s"):
        assert part in outcome.out


def test_a_wrong_result_fails_unless_unchecked(cli, monkeypatch):
    reference = MLA.reference
    monkeypatch.setattr(MLA, "reference", lambda *args: [1.1 * reference(*args)[0]])
    outcome = cli(*SMALL)
    assert outcome.status == 1
    assert "FAILED" in outcome.out
    assert cli(*SMALL, "--nocheck").status == 0


@pytest.mark.parametrize(
    ("mode", "dtype", "suffix"),
    [("decode", "float16", "npz"), ("decode-int8", "bfloat16", "safetensors")],
)
def test_own_tensors(cli, mode, dtype, suffix):
    params = MLA(**MLA.modes[mode])
    inputs = testing.make_inputs(params, dtype=dtype, seed=5)
    save_tensors(f"in.{suffix}", {k.replace("Cache", "_cache"): v for k, v in inputs.items()})
    argv = ("run", f"--inputs=in.{suffix}", "--param", json.dumps(params.to_json()))
    assert "is the input file" in cli(*argv, f"--output=./in.{suffix}").err
    assert cli(*argv, f"--output=out.{suffix}").status == 0
    got = load_tensors(f"out.{suffix}")["attenOut"]
    testing.assert_close(got, testing.reference(params, inputs)[0])


def test_int64_lengths_get_advice(cli):
    inputs = testing.make_inputs(DECODE)
    save_tensors("a.safetensors", inputs | {"contextLens": inputs["contextLens"].astype(np.int64)})
    outcome = cli("run", "--inputs=a.safetensors")
    assert outcome.status == 1
    assert "contextLens is int64 in the file. Convert it to int32" in outcome.err


@pytest.mark.parametrize("sanitize", ["raise", "warn", "off"])
def test_a_stray_block_fails_in_every_sanitizer_mode(cli, sanitize):
    inputs = testing.make_inputs(DECODE)
    inputs["blockTables"][0, 0] = 99
    save_tensors("a.safetensors", inputs)
    outcome = cli("run", "--inputs=a.safetensors", f"--sanitize={sanitize}", "--json")
    assert (outcome.status, outcome.json["ok"]) == (1, False)


def test_a_refused_launch_gives_its_status(cli):
    outcome = cli("run", "--heads=7", "--json")
    assert (outcome.status, outcome.json["error"]["status"]) == (1, "ERROR_INVALID_PARAM")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--preset=x", "deepseek-v2-lite, deepseek-v3"),
        ("--op=x", "MultiLatentAttention"),
        ("--mode=x", "decode-nz"),
        ("--bacth=1", "Did you mean --batch?"),
        ("--batch", "needs a value"),
        ("--batch=0", "--batch"),
        ("--batch=3 --lengths=1,2", "contradicts"),
        ("--lengths=1,x", "whole numbers"),
        ("--param=head_nun=1", "Did you mean head_num?"),
        ("--param={headNum:1}", "not valid JSON"),
        ("--size=depth=1", "takes no size 'depth'"),
        ("--op=HcPre --batch=3", "`rows`, `hidden`. Give one as --size=NAME=VALUE. --batch,"),
        ("--op=ChunkKdaFwd --heads=4", "use --size if"),
        ("--size=blocks=many", "whole number"),
        ("--tensor_parallel=3", "does not divide 128"),
        ("--chip=x", "Ascend910B2"),
        ("--platform=x", "no 'x' platform"),
        ("--inputs=x.npz", "x.npz: No such file"),
        ("--inputs=x.npz --batch=2", "drop it or --inputs"),
        ("--mode=decode --output=x.npz", "x.safetensors instead"),
        ("--output=no/x.npz", "no directory"),
        ("--batch=64 --context_len=100000", "host memory"),
        ("--blocks=100000", "host memory"),
        ("--mode=prefill-window --lengths=50000", "host memory"),
    ],
)
def test_bad_usage(cli, monkeypatch, argv, message):
    monkeypatch.setattr(host_memory, "capacity", lambda: 8 << 30)
    outcome = cli("run", *argv.split(), "--json")
    assert outcome.status == 2
    assert message in outcome.json["error"]["message"]
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("mode", "sizes"),
    [
        ("decode", {"lengths": [900, 2000], "blocks": 60}),
        ("spec", {"lengths": [900, 2000], "q_lengths": 4}),
        ("prefill-window", {"lengths": [1000]}),
    ],
)
def test_the_memory_estimate_is_close(mode, sizes):
    generate = partial(testing.make_inputs, MLA(**MLA.modes[mode]))
    actual = sum(array.nbytes for array in generate(**sizes).values())
    assert host_memory.estimate_inputs(generate, sizes) == pytest.approx(actual, rel=0.15)
