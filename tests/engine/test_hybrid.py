"""Models with linear attention, against `transformers`."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine import capacity, models, runs

pytestmark = runs.needs_newer

REQUESTS = [runs.request(length, text=length) for length in (2, 70, 200)]
"""The first is shorter than the convolution. The last is prefilled in parts, beside decoding."""


def check(model, run, *allowed):
    runs.assert_findings(run.output, *allowed)
    runs.assert_greedy(model, run.results)
    runs.assert_logprobs(model, run.results)


def add_draft_layer(folder):
    """It guesses from the last token's embedding alone, and so is right some of the time."""
    weights, last = load_file(path := folder / "model.safetensors"), "layers.1."
    added = {
        f"layers.0.{key.partition(last)[2]}": 0 * x for key, x in weights.items() if last in key
    }
    norm = next(x for key, x in weights.items() if key.endswith("model.norm.weight"))
    added |= {f"pre_fc_norm_{part}.weight": 0 * norm for part in ("embedding", "hidden")}
    added |= {
        "norm.weight": norm.clone(),
        "fc.weight": torch.eye(len(norm), 2 * len(norm)).to(norm),
    }
    save_file(weights | {f"mtp.{key}": x for key, x in added.items()}, path)


def test_qwen3_5_with_drafts(tmp_path):
    """A refused draft must leave no trace in the convolution's history or in the state."""
    model = models.save(models.qwen3_5(mtp_num_hidden_layers=1), tmp_path)
    add_draft_layer(tmp_path)
    drafts = {"method": "mtp", "num_speculative_tokens": 2}
    run = runs.served(tmp_path, REQUESTS, speculative_config=drafts, disable_log_stats=False)
    check(model, run, "copy.source-partly-written")
    capacity.assert_fit_agrees(tmp_path, run)
    accepted, drafted = (run.counters[f"spec_decode_num_{x}_tokens"] for x in ("accepted", "draft"))
    assert 0 < accepted < drafted


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_qwen3_next(tmp_path, mode):
    model = models.save(models.qwen3_next(), tmp_path)
    check(model, run := runs.served(tmp_path, REQUESTS, enforce_eager=mode == "eager"))
    capacity.assert_fit_agrees(tmp_path, run)


def test_qwen3_5_on_two_devices(tmp_path):
    model = models.save(models.qwen3_5(), tmp_path)
    run = runs.served(tmp_path, REQUESTS, flags=["--devices=2"], tensor_parallel_size=2)
    check(model, run)
    capacity.assert_fit_agrees(tmp_path, run)


def test_qwen3_5_takes_over_cached_and_freed_states(tmp_path):
    """There are few blocks, so the last round's states lie where others' states and keys were."""
    model = models.save(models.qwen3_5(), tmp_path)
    first, single = runs.request(300), runs.request(1, text=1)
    again = runs.request(20, text=2, prefix=first["prompt"][:280])
    others = [runs.request(length, text=length + 1) for length in (1, 2, 270)]
    engine = {"enable_prefix_caching": True, "num_gpu_blocks_override": 10, "max_model_len": 512}
    engine |= {"max_num_batched_tokens": 256}
    rounds = [[first, single], [again, *REQUESTS[:2]], others]
    run = runs.generate(tmp_path, rounds, **runs.SMALL | engine)
    assert run.status == 0, run.output
    check(model, run)
    assert run.results[2]["cached"] == 256


def test_qwen3_5_in_float16_is_refused_by_name(tmp_path):
    models.save(models.qwen3_5(), tmp_path)
    run = runs.generate(tmp_path, [REQUESTS], dtype="float16", enforce_eager=True, **runs.SMALL)
    assert run.status and "chunk_gated_delta_rule_fwd_h_vllm" in run.output
