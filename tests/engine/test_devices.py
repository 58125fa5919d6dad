"""A DeepSeek with experts on two devices, against `transformers`."""

import pytest

from tests.engine import capacity, models, runs

TWO = ["--devices=2"]


def check(folder, config, **engine):
    model = models.save(config, folder)
    run = runs.served(folder, **{"flags": TWO, "max_num_seqs": 2} | engine)
    runs.assert_findings(run.output)
    runs.assert_greedy(model, run.results)
    return run


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("experts", ["sliced", "shared_out"])
def test_tensor_parallel(tmp_path, experts, mode):
    engine = {"enable_expert_parallel": experts == "shared_out", "enforce_eager": mode == "eager"}
    run = check(tmp_path, models.deepseek_moe(), tensor_parallel_size=2, **engine)
    capacity.assert_fit_agrees(tmp_path, run)


@runs.needs_newer
def test_decode_context_parallel(tmp_path):
    engine = {"decode_context_parallel_size": 2, "enable_expert_parallel": True}
    check(tmp_path, models.deepseek_moe(), tensor_parallel_size=2, **engine)


def test_pipeline_parallel(tmp_path):
    """The older plug-in's asynchronous scheduler loses a token here, as docs/vllm.md says."""
    engine = {"async_scheduling": False} if runs.IS_OLDER else {}
    run = check(tmp_path, models.deepseek_moe(), pipeline_parallel_size=2, **engine)
    capacity.assert_fit_agrees(tmp_path, run)


def test_data_parallel(tmp_path):
    model, results = models.save(models.deepseek_moe(), tmp_path), []
    arguments = "--skip-tokenizer-init", "--data-parallel-size=2", "--enable-expert-parallel"
    with runs.server(tmp_path, tmp_path, *arguments, flags=TWO) as post:
        for rank, request in enumerate(runs.PROMPTS):
            body = {"prompt": request["prompt"], "return_token_ids": True, **request["sampling"]}
            answer = post(
                "completions", body | {"logprobs": None}, **{"X-data-parallel-rank": rank}
            )
            results.append({"prompt": request["prompt"], "tokens": answer["token_ids"]})
    runs.assert_greedy(model, results)


def test_an_a3_dispatches_and_combines(tmp_path):
    trace = tmp_path / "trace.json"
    check(
        tmp_path,
        models.deepseek_wide(),
        flags=[*TWO, "--chip=Ascend910_9391", f"--trace={trace}"],
        env=runs.for_an_a3(tmp_path),
        tensor_parallel_size=2,
        enable_expert_parallel=True,
    )
    assert all(f"MoeDistribute{step}" in trace.read_text() for step in ("Dispatch", "Combine"))
