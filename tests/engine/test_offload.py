"""Unmodified vLLM-Ascend, with cache blocks or weights kept in host memory."""

from tests.engine import models, runs

pytestmark = runs.needs_newer

_TIGHT = runs.SMALL | {"max_model_len": 384, "num_gpu_blocks_override": 5}
"""Four blocks of 128 tokens, beside the one that vLLM keeps empty."""


def connector(name, role="kv_both", **options):
    return {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": options}


def assert_a_prefix_comes_back(folder, config, transfer, **engine):
    """Other prompts overwrite every block on the device, so a hit can only come from the host."""
    model = models.save(config, folder)
    rounds = [[runs.request(290, text=text)] for text in (0, 1, 2, 0)]
    run = runs.generate(folder, rounds, kv_transfer_config=transfer, **_TIGHT | engine)
    assert run.status == 0, run.output
    assert [result["cached"] for result in run.results] == [0, 0, 0, 256]
    runs.assert_logprobs(model, run.results)
    runs.assert_findings(run.output)
    return run


def test_evicted_blocks_come_back_from_pinned_memory(tmp_path):
    transfer = connector("OffloadingConnector", cpu_bytes_to_use=32 << 20)
    assert_a_prefix_comes_back(tmp_path, models.qwen3(), transfer, enforce_eager=True)


def test_evicted_blocks_come_back_from_a_shared_mapping_and_files(tmp_path):
    files = {"type": "fs", "root_dir": str(tmp_path / "blocks")}
    tiers = {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [files]}
    transfer = connector(
        "OffloadingConnector", cpu_bytes_to_use=32 << 20, pin_shared_mmap=True, **tiers
    )
    run = assert_a_prefix_comes_back(tmp_path, models.deepseek(), transfer)
    assert "Pinned shared offload mmap" in run.output
    assert any(each.is_file() for each in (tmp_path / "blocks").rglob("*"))


def test_a_preempted_request_resumes_from_the_host(tmp_path):
    """Each request fills two blocks, and then needs a third."""
    model = models.save(models.qwen3(), tmp_path)
    engine = {
        "kv_transfer_config": connector("PreemptOffloadConnector", "kv_consumer"),
        "additional_config": {"scheduler_config": {"recompute_scheduler_enable": True}},
        "max_num_batched_tokens": 512,
    }
    requests = [runs.request(252, text=text) for text in range(2)]
    run = runs.served(tmp_path, requests, enforce_eager=True, **_TIGHT | engine)
    assert "Prepared preempt offload H2D load" in run.output
    runs.assert_logprobs(model, run.results)
    runs.assert_findings(run.output)


def test_weights_are_fetched_layer_by_layer(tmp_path):
    """Both layers go through one buffer on the device."""
    model = models.save(models.qwen3(), tmp_path)
    offload = {"offload_backend": "prefetch", "offload_group_size": 1, "offload_num_in_group": 1}
    run = runs.served(tmp_path, enforce_eager=True, **offload)
    assert "Initialized 2 modules" in run.output
    runs.assert_logprobs(model, run.results)
    runs.assert_findings(run.output)


def test_weights_are_copied_in_for_each_step(tmp_path):
    """Otherwise vLLM asks for a device view of host memory, which is not modelled."""
    model = models.save(models.qwen3(), tmp_path)
    env = {"VLLM_WEIGHT_OFFLOADING_DISABLE_UVA": "1"}
    run = runs.served(tmp_path, env=env, enforce_eager=True, cpu_offload_gb=1)
    assert "Total CPU offloaded parameters" in run.output
    runs.assert_logprobs(model, run.results)
    runs.assert_findings(run.output)
