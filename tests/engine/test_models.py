"""Whole models in vLLM's default graph mode, against `transformers`."""

import numpy as np
import pytest
import torch
import transformers

from tests.engine import capacity, checkpoints, models, runs
from tests.engine.runs import PROMPTS, assert_findings, assert_greedy, served


@pytest.mark.parametrize("config", [models.deepseek_moe, models.qwen3])
def test_greedy_tokens_with_a_cold_and_a_warm_compile_cache(tmp_path, config):
    model = models.save(config(), tmp_path)
    for _ in range(2):
        assert_findings((run := served(tmp_path)).output)
        assert_greedy(model, run.results)
    capacity.assert_fit_agrees(tmp_path, run)


def test_glm5(tmp_path):
    model = models.save(models.glm5(), tmp_path)
    assert_findings((run := served(tmp_path)).output)
    capacity.assert_fit_agrees(tmp_path, run)
    assert_greedy(model, run.results)


def test_sampling_from_qwen3_moe(tmp_path):
    model = models.save(models.qwen3_moe(), tmp_path)
    drawn = {"temperature": 1, "seed": 1, "logprobs": 3}
    options = [drawn, drawn, drawn | {"seed": 2}, drawn | {"top_k": 3}, drawn | {"top_p": 0.05}]
    penalised = runs.request(60, repetition_penalty=2, frequency_penalty=2, max_tokens=24)
    run = served(tmp_path, [*(runs.request(5, **each) for each in options), penalised, *PROMPTS])
    first, again, other, top_k, top_p, fresh, *greedy = run.results
    assert_findings(run.output)
    assert_greedy(model, greedy)
    capacity.assert_fit_agrees(tmp_path, run)
    assert first["tokens"] == again["tokens"] != other["tokens"]
    assert len(set(fresh["tokens"]) - set(fresh["prompt"])) == 24
    for step, reported in zip(models.logprobs(model, first), first["logprobs"], strict=True):
        np.testing.assert_allclose(list(reported.values()), step[[*map(int, reported)]], atol=0.15)

    def better(result):
        """The probabilities of the tokens that are clearly better than the one drawn."""
        scores = models.logprobs(model, result)
        return np.exp(scores) * (scores > scores[np.arange(8), result["tokens"], None] + 0.1)

    assert np.count_nonzero(better(top_k), axis=1).max() < 3
    assert better(top_p).sum(1).max() < 0.05 < better(first).sum(1).max()


def test_w8a8_deepseek(tmp_path):
    """Quantising can send a token to another expert. A token drawn at random loses about 3."""
    model = models.save(models.deepseek_moe(), tmp_path)
    checkpoints.quantise(model, tmp_path)
    assert_findings((run := served(tmp_path, quantization="ascend")).output)
    capacity.assert_fit_agrees(tmp_path, run)
    regrets = np.concatenate([models.regret(model, result) for result in run.results])
    assert np.median(regrets) == 0 and regrets.mean() < 0.15


@pytest.mark.parametrize("method", ["ngram", "mtp"])
def test_speculative_decoding_gives_the_greedy_tokens(tmp_path, method):
    model = models.save(models.deepseek_moe(), tmp_path)
    drafts = {"method": method, "num_speculative_tokens": 2}
    if method == "mtp":
        checkpoints.add_draft_layer(tmp_path)
    else:
        drafts |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    requests = [*PROMPTS, runs.request(900)]
    run = served(tmp_path, requests, speculative_config=drafts)
    # A request's count is written while all counts go to the host, which reads only the others.
    assert_findings(run.output, *[] if runs.IS_OLDER else ["copy.source-partly-written"])
    assert_greedy(model, run.results)


def test_a_chat_request_to_a_real_model(tmp_path):
    name, chat = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [{"role": "user", "content": "Who are you?"}],
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    want = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, -12:]
    with runs.server(tmp_path, name) as post:
        answer = post("chat/completions", {"messages": chat, "max_tokens": 12, "temperature": 0})
    assert answer["message"]["content"] == tokenizer.decode(want)


def test_sparse_deepseek_on_a_prompt_longer_than_its_top_k(tmp_path):
    config = models.deepseek_sparse()
    model = models.save(config, tmp_path)
    requests = [PROMPTS[0], runs.request(config.index_topk + 700)]
    run = served(tmp_path, requests)
    capacity.assert_fit_agrees(tmp_path, run)
    assert_findings(run.output)
    assert_greedy(model, run.results)
