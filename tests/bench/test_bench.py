"""The benchmark's bookkeeping. No test here asserts a time."""

import json
import os
import subprocess
import sys

import pytest
from helpers import SCALE, mla

import sim_npu as npu
from sim_npu import cli, testing
from sim_npu.bench import attention, machine, peers, suite
from sim_npu.bench.harness import Bench
from sim_npu.bench.report import Ceilings, Figure


def test_300_serving_steps_compile_at_most_12_programs(device):
    steps = list(attention.serving_steps())
    batches = [len(lengths) for lengths in steps]
    assert (len(steps), min(batches), max(batches)) == (300, 1, 64)
    assert steps[0].max() < 128 < 900 < max(lengths.max() for lengths in steps)
    (workload,) = suite.select(["serving"])
    (figure,) = workload.run(Bench(device, "bfloat16", 1, False)).figures
    assert 0 < figure.value <= 12


def test_the_peers_compute_the_same_attention():
    pytest.importorskip("torch")
    inputs = testing.make_inputs(mla())
    (expected,) = testing.reference(mla(), inputs)
    for tuned in (False, True):
        testing.assert_close(peers.torch_decode(inputs, SCALE, "float32", tuned=tuned)(), expected)
    params = mla(2, kv_head_num=2, calc_type="prefill", mask_type="causal_mask")
    inputs = testing.make_inputs(params, lengths=[200])
    (expected,) = testing.reference(params, inputs)
    testing.assert_close(peers.torch_prefill(inputs, 2, SCALE, "float32")(), expected)


def test_cost_counts_the_keys_that_each_query_sees(device):
    params = mla(128, calc_type="spec")
    inputs = testing.make_inputs(params, lengths=[10], q_lengths=2)
    op = npu.Operation(params, device)
    op(*testing.to_device(params, inputs, device))
    assert op.cost() == (2 * 128 * 1088 * (9 + 10), 2 * (576 * 10 + 1088 * 2 * 128))


def test_the_ceiling_is_the_slower_of_arithmetic_and_memory():
    ceilings = Ceilings(flops=100, bandwidth=10)
    assert (ceilings.seconds(1000, 10), ceilings.seconds(100, 50)) == (10, 5)
    assert [Figure("", 2, sense, 1).met for sense in (">=", "<=")] == [True, False]


def test_the_command_reports_and_plots(tmp_path, capsys):
    plot = tmp_path / "roofline.png"
    assert cli.main(["bench", "smallest", "--rounds=1", "--json", f"--plot={plot}"]) == 0
    report = json.loads(capsys.readouterr().out)
    (row,) = report["workloads"]
    assert row["flops"] == 2 * 8 * 1088
    assert row["gflops"] == pytest.approx(row["flops"] / row["seconds"] / 1e9)
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("argument", ["nothing", "--dtype=int8", "--plot=x.txt", "--rounds=0"])
def test_bad_usage_is_refused_before_any_timing(argument):
    assert cli.main(["bench", argument]) == 2


def test_a_second_run_finds_its_programs_compiled(tmp_path):
    env = {k: v for k, v in os.environ.items() if not k.startswith("JAX_")}
    env |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    command = [sys.executable, "-m", "sim_npu", "run", "--lengths=5", "--heads=8"]
    logs = [
        subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr
        for _ in range(2)
    ]
    assert ["cache hit" in log for log in logs] == [False, True]


@pytest.mark.parametrize(
    ("absent", "names"),
    [("torch", ["torch-step", "triton-1"]), ("triton", ["triton-1", "triton-128"])],
)
def test_workloads_are_skipped_without_the_package_they_need(absent, names, monkeypatch, capsys):
    monkeypatch.setattr(peers, f"have_{absent}", lambda: False)
    monkeypatch.setattr(machine, "ceilings", lambda *_: Ceilings(flops=1e9, bandwidth=1e9))
    assert cli.main(["bench", *names]) == 0
    assert f"is not installed: {', '.join(names)}." in capsys.readouterr().out


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_rotary_kernel_is_held_to_five_times_pytorch(device, dtype, monkeypatch):
    """The workload itself requires that both give the same numbers."""
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    monkeypatch.setattr(Bench, "time", lambda *_, **__: {"ours": 6.0, "cpu": 2.0})
    (workload,) = suite.select(["triton-128"])
    result = workload.run(Bench(device, dtype, 1, True))
    assert result.figures == [Figure("time / cpu", 3.0, "<=", 5.0)]


def test_a_race_is_against_the_fastest_peer_with_the_same_answer(device, monkeypatch):
    seconds = {"ours": 1.0, "near": 3.0, "far": 9.0, "base": 2.0}
    monkeypatch.setattr(Bench, "time", lambda _, **racing: {x: seconds[x] for x in racing})
    bench = Bench(device, "float16", 1, True)
    ours = bench.launcher(mla(), lengths=[5])
    answer = ours()[0].numpy().astype("f4")
    rivals = {"far": lambda: answer, "near": lambda: 1.03 * answer}
    result = bench.race(ours, rivals, least=2, error=0.05, within={"base": (ours, 0.4)})
    assert result.figures == [
        Figure("speed / near", 3.0, ">=", 2),
        Figure("time / base", 0.5, "<=", 0.4),
    ]
    assert (result.peers, result.flops) == ({"far": 9.0, "near": 3.0}, ours.op.cost().flops)
    with pytest.raises(AssertionError, match="near"):
        bench.race(ours, rivals, error=0.01)
