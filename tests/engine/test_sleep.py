"""An engine sleeps at both levels, gives its memory back, and wakes to the same tokens."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.engine import models, runs
from tests.engine import test_deepseek_v4 as v4

CACHE = 64 << 20
RELOAD = ["reload_weights"]
CLEANUP = {"rl_config": {"enabled": True, "sleep_mode_extra_cleanup": True}}


def saved(config, folder):
    """With 48 MiB of weights, which stand out from what else a process takes and gives back."""
    config.intermediate_size = 16384
    return models.save(config, folder)


def slept(folder, in_workers=RELOAD, config=(), **engine):
    """Serves before any sleep, after level 1, and after level 2."""
    return runs.generate(
        folder,
        [runs.PROMPTS] * 3,
        script="sleeper.py",
        env={"PYTHONPATH": str(Path(__file__).parent)},
        in_workers=in_workers,
        enable_sleep_mode=True,
        kv_cache_memory_bytes=CACHE,
        additional_config={"weight_nz_mode": 0, **dict(config)},  # Waking refuses NZ.
        **runs.SMALL | engine,
    )


def check(model, run):
    assert run.status == 0, run.output
    runs.assert_findings(run.output)
    assert len(run.results) == 3 * len(runs.PROMPTS)
    runs.assert_greedy(model, run.results)
    runs.assert_logprobs(model, run.results)


def check_memory(model, run):
    weights = 2 * model.num_parameters()
    for level in "12":
        freed = np.subtract(run.counters[level]["awake"], run.counters[level]["asleep"])
        device, host = freed.sum(axis=0)
        assert device > 0.95 * (len(freed) * CACHE + weights)
        assert level == "1" or host > 0.8 * weights, "Only level 1 keeps a copy on the host."


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("config", [models.qwen3, models.deepseek])
def test_both_levels(tmp_path, config, mode):
    model = saved(config(), tmp_path)
    check(model, run := slept(tmp_path, enforce_eager=mode == "eager"))
    check_memory(model, run)


@runs.needs_newer
def test_states_of_linear_attention(tmp_path):
    model = models.save(models.qwen3_next(), tmp_path)
    check(model, slept(tmp_path))


@runs.needs_newer
def test_two_ranks_that_drop_their_graphs_and_groups(tmp_path):
    model = saved(models.qwen3(), tmp_path)
    run = slept(tmp_path, config=CLEANUP, flags=["--devices=2"], tensor_parallel_size=2)
    check(model, run)
    check_memory(model, run)
    assert re.search("Destroyed [1-9].* HCCL process groups", run.output)


@runs.needs_newer
def test_compressed_caches_under_graphs_that_are_captured_again(tmp_path):
    """The captures' warm-up runs attend caches that have just been woken."""
    v4.save(tmp_path)
    run = slept(tmp_path, config=CLEANUP, max_model_len=512)
    assert run.status == 0, run.output
    runs.assert_findings(run.output)
    steps = [zip(x["tokens"], x["logprobs"], strict=True) for x in run.results]
    chosen = [[(token, step[str(token)]) for token, step in each] for each in steps]
    before, *after = np.reshape(chosen, (3, len(runs.PROMPTS), 8, 2))
    np.testing.assert_allclose(after, [before] * 2, atol=0.05)


def test_level_2_without_reloading_names_the_first_weight(tmp_path):
    models.save(models.qwen3(), tmp_path)
    run = slept(tmp_path, in_workers=[], enforce_eager=True)
    assert run.status == 1 and len(run.results) == 2 * len(runs.PROMPTS), run.output
    assert set(re.findall(r"\[error: ([\w.-]+)]", run.output)) == {"memory.discarded"}
    assert re.search(
        r"RmsNorm at .* the parameter \S*embed_tokens.weight .*allocated at \S*"
        r"vocab_parallel_embedding.py:\d+ and put to sleep at \S*camem.py",
        run.output,
    )
