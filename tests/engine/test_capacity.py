"""`sim-npu fit` against `vllm serve`, both with their default settings."""

import json
import subprocess
import time

import pytest

from tests.engine import capacity, models, runs

pytestmark = runs.needs_newer


def test_fit_knows_how_many_sequences_a_hybrid_holds(tmp_path):
    """The memory is so small that the cache gets half of it. The server never finishes starting."""
    sizes = {"vocab_size": 32768, "max_position_embeddings": 131072, "mamba_ssm_dtype": "float32"}
    kinds = {"num_hidden_layers": 4, "layer_types": [*["linear_attention"] * 3, "full_attention"]}
    models.save(models.qwen3_5(**sizes | kinds), tmp_path)
    command = [runs.SIM_NPU, "exec", "--loopback", memory := "--memory=600MiB", "vllm", "serve"]
    command += [tmp_path, "--host=127.0.0.1", "--skip-tokenizer-init", "--max-model-len=1024"]
    with (log := tmp_path / "output.txt").open("w") as output:
        env = runs.environment(tmp_path)
        server = subprocess.Popen(command, stdout=output, stderr=output, env=env, cwd=tmp_path)
    try:
        while not capacity.LOGGED.search(log.read_text()):
            assert server.poll() is None, log.read_text()
            time.sleep(0.25)
    finally:
        server.terminate()
        server.wait()
    tokens, sequences = capacity.logged(log.read_text())
    flags = memory, f"--context_len={tokens}", "--tensor_parallel=1", "--batch=1", "--json"
    (row,) = json.loads(subprocess.check_output([runs.SIM_NPU, "fit", tmp_path, *flags]))["rows"]
    assert row["max_batch"] == pytest.approx(sequences, rel=0.05)
