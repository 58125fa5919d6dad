"""`fit`'s concurrency, against what vLLM logs when it has sized its cache."""

import json
import re

import pytest

import sim_npu as npu
from sim_npu.serving import Architecture, fit
from tests.engine import runs

LOGGED = re.compile(r"Maximum concurrency for ([\d,]+) tokens per request: ([\d.]+)x")


def logged(output):
    """The tokens of a sequence, and how many there would be room for with no override of blocks."""
    tokens, sequences = LOGGED.search(output).groups()
    blocks = re.search(r"num_gpu_blocks=(\d+) with num_gpu_blocks_override=(\d+)", output)
    scale = int(blocks[1]) / int(blocks[2]) if blocks else 1
    return int(tokens.replace(",", "")), float(sequences) * scale


def assert_fit_agrees(folder, run):
    """For a run of `runs.generate` on a whole A2. One group's buffers are 0.7% of the room."""
    if runs.IS_OLDER:  # `fit` follows the newer one.
        return
    engine = json.loads((folder / "job.json").read_text())["engine"]
    tokens, sequences = logged(run.output)
    is_latent_int8 = engine.get("kv_cache_dtype") == "int8" and "quantization" not in engine
    result = fit(
        Architecture.load(folder),
        npu.Device(),
        batch=1,
        context_len=tokens,
        tensor_parallel=engine.get("tensor_parallel_size", 1),
        pipeline_parallel=engine.get("pipeline_parallel_size", 1),
        expert_parallel=engine.get("enable_expert_parallel", False),
        max_batched_tokens=engine["max_num_batched_tokens"],
        draft_tokens=engine.get("speculative_config", {}).get("num_speculative_tokens", 0),
        cache_mode="int8_nzcache" if is_latent_int8 else "krope_ctkv",
        language_model_only=engine.get("language_model_only", False),
    )
    assert result.concurrency == pytest.approx(sequences, rel=0.005), result
