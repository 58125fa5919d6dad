"""Kimi-K3 in vLLM's default graph mode: delta attention, attention residuals and SiTU."""

import numpy as np
import pytest

from tests.engine import capacity, kimi, models, runs

pytestmark = runs.needs_newer


def errors(model, results):
    """Of the log-probabilities that vLLM reports, the largest at each step."""
    return np.array(
        [
            np.abs(step[[*map(int, reported)]] - list(reported.values())).max()
            for result in results
            for step, reported in zip(
                models.logprobs(model, result), result["logprobs"], strict=True
            )
        ]
    )


@pytest.mark.parametrize("quantization", [None, "ascend"])
def test_log_probabilities_agree(tmp_path, quantization):
    """Rounding can send a token to another expert, so a few steps may differ by more."""
    model = kimi.save(tmp_path, int8_experts=bool(quantization))
    requests = [runs.request(length, text=length, logprobs=5) for length in (1, 5, 200)]
    # The plug-in derives a convolution weight after loading, which vLLM would report as missing.
    loader = {"enable_weights_track": False}
    run = runs.served(
        tmp_path, requests, quantization=quantization, model_loader_extra_config=loader
    )
    runs.assert_findings(run.output)
    capacity.assert_fit_agrees(tmp_path, run)
    found = errors(model, run.results)
    assert len(found) == 24 and np.quantile(found, 0.8) < 0.08


def test_k3_1_with_an_int8_cache(tmp_path):
    model = kimi.save(tmp_path)
    kimi.add_indexer(tmp_path)
    requests = [runs.request(length, text=length, logprobs=5) for length in (1, 5, 200)]
    engine = {"language_model_only": True, "kv_cache_dtype": "int8"}
    loader = {"enable_weights_track": False}
    run = runs.served(tmp_path, requests, model_loader_extra_config=loader, **engine)
    runs.assert_findings(run.output)
    capacity.assert_fit_agrees(tmp_path, run)
    found = errors(model, run.results)
    assert len(found) == 24 and np.quantile(found, 0.8) < 0.08
