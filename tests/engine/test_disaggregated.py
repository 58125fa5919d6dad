"""Caches that move between engines, on the real Mooncake in a network that has only loopback."""

import json
import os
import subprocess
from pathlib import Path

import huggingface_hub
import psutil
import pytest

from tests.engine import models, runs

EXAMPLE = Path(__file__).parents[2] / "examples" / "prefill_decode.sh"
ISOLATED = ["--loopback", "--devices=2"]


def with_decoy(length, **more):
    """The decoder computes the last token again."""
    request = runs.request(length, text=length)
    decoy = runs.request(length - 1, text=length + 1)["prompt"] + request["prompt"][-1:]
    return request | {"decoy": decoy, **more}


def split(folder, requests, connector, policy="fail", *, fail="", **engine):
    transfer = {"kv_connector": connector, "kv_load_failure_policy": policy}
    engine |= runs.SMALL | {"kv_transfer_config": transfer, "enable_prefix_caching": False}
    env = {"SIM_NPU_FAIL_TRANSFER": fail}
    run = runs.generate(folder, requests, flags=ISOLATED, env=env, script="split.py", **engine)
    assert run.status == 0 and "still running" not in run.output, run.output
    return run


def assert_from_the_prefiller(model, requests, results):
    real = [x | {"prompt": y["prompt"]} for x, y in zip(results, requests, strict=True)]
    runs.assert_greedy(model, real)
    runs.assert_logprobs(model, real)
    assert all(models.regret(model, result).max() > 0.5 for result in results)


def test_the_decoder_uses_the_prefillers_cache_and_is_told_of_a_failure_or_a_death(tmp_path):
    model = models.save(models.deepseek(), tmp_path)
    requests = [with_decoy(5), with_decoy(290), with_decoy(40), with_decoy(50, kill=True)]
    run = split(tmp_path, requests, "MooncakeConnectorV1", fail="3", enforce_eager=True)
    assert_from_the_prefiller(model, requests[:2], run.results[:2])
    assert [result["reason"] for result in run.results[2:]] == ["error", "error"]
    assert run.results[3]["seconds"] < 120
    runs.assert_findings(run.output, "transfer.failed")


@runs.needs_newer
def test_in_graph_mode_a_failed_transfer_is_computed_again(tmp_path):
    model = models.save(models.qwen3(), tmp_path)
    requests = [with_decoy(128), with_decoy(200), with_decoy(150)]
    run = split(tmp_path, requests, "MooncakeConnectorV2", "recompute", fail="3")
    assert_from_the_prefiller(model, requests[:2], run.results[:2])
    runs.assert_greedy(model, run.results[2:])
    runs.assert_findings(run.output, "transfer.failed")


@runs.needs_newer
def test_a_hybrid_models_states_travel_too_between_two_ranks_and_two(tmp_path):
    model, requests = models.save(models.qwen3_5(), tmp_path), [with_decoy(40), with_decoy(300)]
    run = split(
        tmp_path, requests, "MooncakeConnectorV2", tensor_parallel_size=2, enforce_eager=True
    )
    assert_from_the_prefiller(model, requests, run.results)
    runs.assert_findings(run.output)


@runs.needs_newer
def test_the_pool_restores_a_prefix_that_the_device_has_lost(tmp_path, tmp_path_factory):
    model, config = models.save(models.qwen3(), tmp_path), tmp_path / "mooncake.json"
    sizes = {"global_segment_size": 64 << 20, "local_buffer_size": 16 << 20}
    master = {"metadata_server": "P2PHANDSHAKE", "master_server_address": "127.0.0.1:50051"}
    config.write_text(json.dumps({"protocol": "ascend", "device_name": "", **master, **sizes}))
    extra = {"backend": "mooncake", "lookup_rpc_port": "0"}
    pool = {"kv_connector": "AscendStoreConnector", "kv_role": "kv_both"}
    sockets = {"VLLM_RPC_BASE_PATH": str(tmp_path_factory.mktemp("rpc"))}
    beside_a_master = 'mooncake_master & python "$@"; status=$?; kill $!; exit $status'
    run = runs.generate(
        tmp_path,
        [[runs.request(290, text=text)] for text in (0, 1, 2, 0)],
        flags=[*ISOLATED, "bash", "-c", beside_a_master, "bash"],
        env={"MOONCAKE_CONFIG_PATH": str(config), "PYTHONHASHSEED": "0", **sockets},
        kv_transfer_config=pool | {"kv_connector_extra_config": extra},
        num_gpu_blocks_override=5,
        max_model_len=384,
        enforce_eager=True,
        **runs.SMALL,
    )
    assert run.status == 0, run.output
    assert [result["cached"] for result in run.results] == [0, 0, 0, 256]
    runs.assert_greedy(model, run.results)
    runs.assert_logprobs(model, run.results)
    runs.assert_findings(run.output)


@runs.needs_newer
@pytest.mark.parametrize("mode", ["pull", "layerwise"])
def test_the_manuals_servers_answer_through_the_proxy_and_end_when_one_is_killed(tmp_path, mode):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    question = {"model": name, "prompt": "The capital of France is", "temperature": 0}
    script = f"""
        curl -s 127.0.0.1:8000/v1/completions -H Content-Type:application/json \\
            -d '{json.dumps(question)}'
        echo; curl -s 127.0.0.1:8200/metrics | grep ^vllm:external_prefix_cache_hits_total
        readlink /proc/self/ns/net
        for each in /proc/[0-9]*; do
            grep -qs -e --port=810[0] $each/cmdline && [ $each/ns/net -ef /proc/self/ns/net ] &&
                kill -KILL ${{each#/proc/}}
        done
        exec sleep 120
    """
    command = [runs.SIM_NPU, "exec", *ISOLATED, EXAMPLE, name, "bash", "-c", script]
    env = runs.environment(tmp_path, LOGS=str(tmp_path), LAYERWISE=json.dumps(mode == "layerwise"))
    done = subprocess.run(
        command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 1 and "The prefill server has ended" in done.stderr, done.stderr
    answer, hits, network = done.stdout.splitlines()
    assert "Paris" in json.loads(answer)["choices"][0]["text"] and float(hits.split()[-1]) >= 4
    runs.assert_findings(done.stderr)
    links = (Path(f"/proc/{x.pid}/ns/net") for x in psutil.process_iter())
    assert network not in [os.readlink(link) for link in links if os.path.exists(link)]
