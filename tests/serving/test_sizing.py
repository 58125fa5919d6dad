"""`fit` for whole models."""

import json
from dataclasses import replace

import pytest

import sim_npu as npu
from sim_npu import cli
from sim_npu.device.chips import find_chip
from sim_npu.serving import Architecture, ModelConfig, fit
from sim_npu.serving.sizing.architecture import built_in

GIB = 2**30


def sized(model, chip="910B", **options):
    options = {"batch": 1, "context_len": 4096} | options
    return fit(Architecture.load(model), npu.Device(chip), **options)


def run(capsys, *argv):
    status = cli.main([*map(str, argv), "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_deepseek_v3_needs_many_devices():
    one = sized("deepseek-v3")
    assert one.weight_bytes == pytest.approx(2 * 671e9, rel=1e-3)
    assert (one.rule, one.max_batch) == ("memory.capacity", 0) and "weights" in one.reason
    options = {"tensor_parallel": 16, "quantization": "w8a8", "context_len": 32768}
    many = sized("deepseek-v3", **options)
    assert many.accepted and 39 * GIB < many.weight_bytes < 42 * GIB
    assert many.cache_bytes == 61 * 32768 * 1152
    assert sized("deepseek-v3", batch=many.max_batch, **options).accepted
    assert sized("deepseek-v3", batch=many.max_batch + 1, **options).rule == "memory.capacity"
    assert many.step_range[0] < many.step_seconds < many.step_range[1]
    assert many.step_seconds > 37e9 / 16 / 1.6e12  # The active weights must be read.


@pytest.mark.parametrize(("chip", "offered"), [("A2", 60.96), ("A3", 61.27), ("910B4", 29.5)])
def test_a_chip_offers_less_than_its_nominal_memory(chip, offered):
    assert npu.Device(chip).memory.capacity / GIB == pytest.approx(offered, abs=0.005)


def test_weights_of_61_gib_need_more_than_an_a2_offers(capsys):
    argv = "fit", "qwen3-32b", "--tensor_parallel=1", "--batch=1", "--context_len=4k"
    (row,) = run(capsys, *argv)[1]["rows"]
    assert (row["rule"], row["max_batch"]) == ("memory.capacity", 0)
    (row,) = run(capsys, *argv, "--memory=64GiB", "--memory_utilization=1")[1]["rows"]
    assert (row["rule"], row["max_batch"]) == (None, 2)


def test_only_the_group_that_dispatches_follows_the_hccl_buffer_size(monkeypatch):
    options = {"tensor_parallel": 2, "pipeline_parallel": 2}
    monkeypatch.setenv("HCCL_BUFFSIZE", "1024")
    assert sized("qwen3-30b-a3b").buffer_bytes == 0
    assert sized("qwen3-30b-a3b", **options).buffer_bytes == 400 << 20
    options["expert_parallel"] = True
    assert sized("qwen3-30b-a3b", **options).buffer_bytes == (800 << 20) + 2 * GIB
    monkeypatch.setenv("HCCL_BUFFSIZE", "1G")
    with pytest.raises(ValueError, match=r"HCCL_BUFFSIZE.*'1G'"):
        sized("qwen3-30b-a3b", **options)


def test_memory_is_near_what_vllm_takes():
    """`max_memory_allocated` after vLLM 0.35.0 had started SmolLM2-135M with 32 blocks."""
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    sizes |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    model = Architecture.from_json(sizes | {"model_type": "llama", "tie_word_embeddings": True})
    got = fit(model, npu.Device(), batch=2, context_len=2048, max_batched_tokens=64)
    total = got.weight_bytes + got.cache_bytes + got.workspace_bytes
    assert total == pytest.approx(474_054_176, rel=0.05)


def test_each_kind_of_parallelism_splits_what_it_should():
    def qwen(**options):
        return sized("qwen3-235b-a22b", **options)

    whole = qwen()
    assert whole.cache_bytes == 94 * 4096 * 2 * 4 * 128 * 2
    assert qwen(tensor_parallel=8).cache_bytes == whole.cache_bytes // 4  # It has 4 key heads.
    assert qwen(pipeline_parallel=2).cache_bytes == whole.cache_bytes // 2
    assert qwen(pipeline_parallel=2).weight_bytes == pytest.approx(whole.weight_bytes / 2, 1e-3)
    experts, spread = 94 * 128 * 3 * 4096 * 1536 * 2, qwen(data_parallel=16, expert_parallel=True)
    assert spread.weight_bytes == whole.weight_bytes - experts * 15 // 16
    assert spread.tokens_per_second == pytest.approx(16 / spread.step_seconds)
    assert qwen(data_parallel=3, expert_parallel=True).rule == "model.split"


def test_another_route_is_named_and_other_operators_are_judged():
    narrow = sized("deepseek-v3", tensor_parallel=32)
    assert narrow.rule == "mla.heads" and "would launch" in narrow.note and narrow.max_batch
    many = Architecture.from_json(built_in()["qwen3-30b-a3b"] | {"num_experts_per_tok": 200})
    assert "MoeGatingTopK" in fit(many, npu.Device(), batch=1, context_len=1).reason


def test_fit_takes_only_what_it_uses(capsys):
    assert run(capsys, "fit", "qwen3-8b", "--sanitize=warn")[0] == 2
    with pytest.raises(TypeError, match=r"Architecture\.load"):
        fit(ModelConfig.from_json(built_in()["deepseek-v3"]), npu.Device(), batch=1, context_len=1)


@pytest.mark.parametrize(
    ("name", "option", "said"),
    [
        ("qwen3-8b", {"dtype": "int8"}, "bfloat16 or float16"),
        ("qwen3-8b", {"expert_parallel": True}, "no experts"),
        ("qwen3-8b", {"cache_mode": "int8_nzcache"}, "for latent attention"),
        ("deepseek-v3.2", {"cache_mode": "int8"}, "int8_nzcache, got 'int8'"),
    ],
)
def test_an_option_that_cannot_have_its_effect_is_refused(name, option, said):
    with pytest.raises(ValueError, match=said):
        sized(name, **option)


def test_the_tables_fit_80_columns_and_time_only_what_runs(capsys):
    flags = "--quantization=w8a8", "--tensor_parallel=8,16", "--batch=1,128", "--context_len=32k"
    assert cli.main(["fit", "deepseek-v3", *flags]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("TP")]
    assert len(rows) == 4 + 1 and max(map(len, rows)) <= 80
    assert rows[-1].split()[:3] == ["TP16", "1", "32768"]


def test_the_command_takes_short_names_and_draws(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    flags = "--chip=910B", "--context_len=32k", "--tensor_parallel=2", f"--plot={tmp_path}/p.png"
    status, report = run(capsys, "fit", "Qwen3-8B", *flags)
    assert (status, report["chip"], report["rows"][0]["context_len"]) == (0, "Ascend910B2", 32768)
    assert (tmp_path / "p.png").stat().st_size and run(capsys, "fit", "qwen4")[0] == 2


def test_refitted_curves_serve_their_own_chip_alone(capsys, tmp_path, monkeypatch):
    def steps():
        return [sized("qwen3-8b", chip).step_seconds for chip in ("A2", "A3")]

    rows = [f"matmul,A3,{m},{n},4096,{500 + n / 10 + m}" for m in (1, 256) for n in (1024, 8192)]
    (path := tmp_path / "mine.csv").write_text("\n".join(["kind,chip,m,n,k,microseconds", *rows]))
    a2, a3 = steps()
    assert run(capsys, "timings", path, f"--refit={tmp_path}/mine.json")[0] == 0
    monkeypatch.setenv("SIM_NPU_TIMING", f"{tmp_path}/mine.json")
    assert steps()[0] == a2 and steps()[1] > 2 * a3


def test_a_trace_shows_overlap_and_stalls_in_device_time(tmp_path):
    torch = pytest.importorskip("torch")
    device = npu.torch_backend.install(npu.Device(replace(find_chip("A3"), bandwidth=1e9)))
    x, main, side = torch.ones(512, 512).npu(), torch.npu.current_stream(), torch.npu.Stream()

    def step(wait):
        with device.trace(tmp_path / "trace.json") as trace:
            x @ x
            if wait:
                side.wait_stream(main)
            with side:
                x @ x
            device.synchronize()
        return trace.summary()

    together, in_turn = step(False), step(True)
    one = together.operators["aten::mm"].estimated_seconds / 2
    assert together.device_seconds == pytest.approx(one + 70e-6)
    assert in_turn.device_seconds == pytest.approx(2 * one + 35e-6)
    assert in_turn.host_stalled_seconds == pytest.approx(2 * one - 35e-6)
    assert "estimated stream 0" in (tmp_path / "trace.json").read_text()
