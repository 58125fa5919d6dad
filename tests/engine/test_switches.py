"""The switches that the tutorials' command lines set, against `transformers`."""

import re

import numpy as np
import pytest

from tests.engine import checkpoints, models, runs
from tests.engine.test_quantised import REQUESTS, Int8Rows, assert_explained, in_bfloat16

pytestmark = runs.needs_newer

EXPERTS = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "max_num_seqs": 2}
FUSED, STATIC = {"enable_fused_mc2": 1}, {"enable_static_kernel": True}
MEGA = {"hidden_size": 1024, "moe_intermediate_size": 512}
"""The smallest experts that an A3 takes at levels 2 and 3."""
OPTIMISED = "Super kernel optimization is enabled"


def fused(folder, level, config=None, **engine):
    """A run on two A3s, whose experts must all go through that level's operator."""
    flags = ["--devices=2", "--chip=Ascend910_9391", f"--trace={folder / 'trace.json'}"]
    config = {"enable_fused_mc2": level} | (config or {})
    engine |= {"additional_config": config, "env": runs.for_an_a3(folder)}
    run = runs.served(folder, REQUESTS, flags=flags, **EXPERTS | engine)
    runs.assert_findings(run.output)
    used = re.findall(
        "DispatchFfnCombine|MegaMoe|MoeDistribute", (folder / "trace.json").read_text()
    )
    assert set(used) == {"DispatchFfnCombine" if level == 1 else "MegaMoe"}
    return run


def experts_for(level):
    return models.qwen3_moe(**MEGA if level > 1 else {})


@pytest.mark.parametrize("level", [1, 2])
def test_fused_experts_with_static_and_super_kernels(tmp_path, level):
    model = models.save(experts_for(level), tmp_path)
    run = fused(tmp_path, level, {"ascend_compilation_config": STATIC})
    assert OPTIMISED in run.output
    runs.assert_rounding(np.concatenate([runs.errors(model, each) for each in run.results]))


@pytest.mark.parametrize(("level", "bits"), [(1, 8), (1, 4), (2, 8), (3, 4)])
def test_quantised_fused_experts(tmp_path, level, bits):
    """Level 3 takes in the shared expert too, if every rank has all of it."""
    shares = level == 3
    config = models.deepseek_moe(**MEGA, q_lora_rank=1536) if shares else experts_for(level)
    models.save(config, tmp_path)
    half = in_bfloat16(model := checkpoints.quantise_feed_forward(tmp_path, bits))
    run = fused(tmp_path, level, {"enable_shared_expert_dp": shares}, quantization="ascend")
    assert ("Fused the shared expert into the MegaMoe operator" in run.output) == shares

    def rounding(result):
        with Int8Rows(half):
            return models.scores(half, result)

    assert_explained(model, rounding, run.results)


def test_an_a2_refuses_fused_experts(tmp_path):
    models.save(models.qwen3_moe(), tmp_path)
    engine = runs.SMALL | EXPERTS | {"additional_config": FUSED, "enforce_eager": True}
    run = runs.generate(tmp_path, [runs.PROMPTS], flags=["--devices=2"], **engine)
    assert run.status and not run.results
    assert "expected an Atlas A3, got Ascend910B2" in run.output, run.output


def test_static_kernels_without_the_graph_compiler(tmp_path):
    model = models.save(models.qwen3(), tmp_path)
    config = {"ascend_compilation_config": STATIC | {"enable_npugraph_ex": False}}
    run = runs.served(tmp_path, additional_config=config)
    runs.assert_findings(run.output)
    runs.assert_logprobs(model, run.results)
    assert OPTIMISED in run.output and "skipped operator collection" not in run.output


def test_batch_invariance(tmp_path):
    """A prompt scores the same alone and in a batch. That says nothing of a device's sums."""
    model = models.save(models.qwen3(), tmp_path)
    short, long = (runs.request(length, text=length) for length in (5, 40))
    engine = runs.SMALL | {"max_num_seqs": 2, "enable_prefix_caching": False}
    env = {"VLLM_BATCH_INVARIANT": "1"}
    run = runs.generate(tmp_path, [[short], [long, short]], env=env, **engine)
    assert run.status == 0 and "Enabling batch-invariant mode" in run.output, run.output
    runs.assert_findings(run.output)
    runs.assert_logprobs(model, run.results)
    assert run.results[0] == run.results[2]
