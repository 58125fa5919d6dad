"""Unmodified vLLM-Ascend on a dense DeepSeek-V3, eagerly, with its default cache and processes."""

import pytest

from tests.engine import models, runs

CHUNK = 256


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    model = models.save(models.deepseek(), folder)
    long = runs.request(CHUNK + 100)
    rounds = [[runs.request(5, text=1), long], [runs.request(30, prefix=long["prompt"][:300])]]
    run = runs.generate(folder, rounds, enforce_eager=True, max_num_batched_tokens=CHUNK)
    assert run.status == 0, run.output
    return model, run


def test_tokens_agree_with_transformers(served):
    model, run = served
    assert len(run.results) == 3
    runs.assert_greedy(model, run.results)
    runs.assert_logprobs(model, run.results)


def test_the_shared_prefix_comes_from_the_cache(served):
    assert [result["cached"] for result in served[1].results] == [0, 0, 256]


def test_there_are_no_findings(served):
    runs.assert_findings(served[1].output)


def test_a_cache_of_tens_of_gibibytes_fits_a_laptop(served):
    assert 0 < served[1].peak_bytes < 4 << 30
