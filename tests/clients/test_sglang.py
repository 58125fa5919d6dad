"""SGLang's Ascend back end, unmodified, in the environment that `make sglang-env` builds."""

import json
import os
import subprocess
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parent / "programs/sglang_engine.py"
ENGINES = {"qwen": {}, "qwen-moe": {}, "deepseek": {"tp_size": 2}}
QUIET = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Starts the engines one after another. It gives the verdict, and each model's result."""
    assert "SGLANG_VENV" in os.environ, "Use `make test-clients`, or set SGLANG_VENV."
    home = Path(os.environ["SGLANG_VENV"]).absolute()
    if (note := home / "no-kernels.txt").exists():
        pytest.skip(note.read_text())
    assert (home / ".installed-sglang").exists(), f"`make sglang-env` has not finished in {home}."
    folder = tmp_path_factory.mktemp("sglang")
    environment = os.environ | QUIET | {"SGLANG_CACHE_DIR": str(folder)}

    def run(engines, barrier):
        flags = ("--loopback", "--json", "--devices=2")
        done = subprocess.run(
            [home / "bin/sim-npu", "exec", *flags, PROGRAM, json.dumps([*engines.items()])],
            env=environment | {"SGLANG_ENABLE_WAR_BARRIER": str(int(barrier))},
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=900,
        )
        print(done.stderr)
        said = (line.partition("RESULT ")[2] for line in done.stderr.splitlines())
        results = {each["model"]: each for each in map(json.loads, filter(None, said))}
        return json.loads(done.stdout), results

    return run


@pytest.fixture(scope="module")
def served(run):
    return run(ENGINES, barrier=True)


def test_the_engines_pass_with_warnings_only_of_their_padding(served):
    verdict, _ = served
    assert verdict["ok"] and not verdict["unchecked"], verdict
    assert verdict["processes"] == sum(each.get("tp_size", 1) for each in ENGINES.values())
    rules = {each["rule"] for each in verdict["findings"]}
    assert rules <= {"cache.repeated-slot", "scatter-nd.repeated-index"}


@pytest.mark.parametrize("model", ENGINES)
def test_tokens_and_log_probabilities_are_those_of_transformers(served, model):
    result = served[1][model]
    assert len(result["errors"]) == 40 and result["cached"] == [0, 0, 0, 0, 128]
    spared = 0 if model == "qwen" else 2  # bfloat16 can send a token to another expert.
    for distances in (result["errors"], result["behind"]):
        assert sum(not each < 0.1 for each in distances) <= spared, distances


def test_without_its_barrier_the_race_is_reported_although_sglang_kills_itself(run):
    verdict, results = run({"qwen": {}}, barrier=False)
    assert not (verdict["ok"] or results)
    (race,) = (each for each in verdict["findings"] if each["fails"])
    assert race["rule"] == "stream.race" and race["file"].endswith("mem_cache/memory_pool.py")
    assert "ascend_backend.py" in race["message"]
