"""Quantised models in vLLM's default graph mode, within the error that quantising explains.

The judge is `transformers` in float32, on the weights that the checkpoint stands for. What is
explained is the error of the same model in bfloat16, with the same values rounded to int8.
"""

import copy

import numpy as np
import torch
import transformers

from tests.engine import capacity, checkpoints, models, runs
from tests.engine.models import scores

pytestmark = runs.needs_newer

REQUESTS = [
    runs.request(length, text=length, max_tokens=24, prompt_logprobs=0) for length in (5, 120, 400)
]
"""The second decodes across the edge of a page, and the last is a prompt of several chunks."""


def assert_explained(model, rounding, results):
    """Prompts and generated tokens take different calls, so they are judged apart.

    Rounding sends the odd token to another expert, so large errors are counted and not bounded.
    """
    exact = np.concatenate([scores(model, result) for result in results])
    got, explained = (
        np.abs(np.concatenate([*map(score, results)]) - exact)
        for score in (runs.reported, rounding)
    )
    generated = np.concatenate(
        [np.arange(1 - len(x["prompt"]), len(x["tokens"])) >= 0 for x in results]
    )
    quantiles = 0.5, 0.9, 1
    bounds = np.quantile(explained, quantiles)
    for name, own in {"prompt": ~generated, "generated": generated}.items():
        errors = np.quantile(got[own], quantiles)
        print(f"{name}: median, 90% and worst errors {errors}, where rounding explains {bounds}")
        assert (errors[:2] < 1.5 * bounds[:2]).all()
    far, far_by_rounding = (np.count_nonzero(x > 4 * bounds[1]) for x in (got, explained))
    assert far <= 3 * far_by_rounding


def in_steps(x, step):
    return ((x.float() / step).round().clamp(-128, 127) * step).to(x.dtype)


class Int8Rows(torch.overrides.TorchFunctionMode):
    """Rounds each row that meets a weight of a feed-forward layer."""

    def __init__(self, model):
        named = model.named_parameters()
        weights = (x for name, x in named if ".mlp." in name and "_proj" in name)
        self.storages = {x.untyped_storage().data_ptr() for x in weights}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_product = function is torch.nn.functional.linear
        if is_product and args[1].untyped_storage().data_ptr() in self.storages:
            x, *others = args
            args = in_steps(x, x.abs().amax(-1, keepdim=True).float() / 127), *others
        return function(*args, **kwargs or {})


class Int8Cache(transformers.DynamicCache):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def update(self, keys, values, layer, *others):
        return super().update(*map(in_steps, (keys, values), self.steps[layer]), layer, *others)


def in_bfloat16(model):
    """Buffers, such as the rotary frequencies, stay as they are."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    return model


def test_w4a8_deepseek(tmp_path):
    """The dense layer is W4A8 too, which puts the product into the compiled graph."""
    models.save(models.deepseek_moe(), tmp_path)
    half = in_bfloat16(model := checkpoints.quantise_feed_forward(tmp_path, 4))
    run = runs.served(tmp_path, REQUESTS, quantization="ascend")
    runs.assert_findings(run.output)

    def rounding(result):
        with Int8Rows(half):
            return scores(half, result)

    assert_explained(model, rounding, run.results)


def test_qwen3_with_an_int8_cache(tmp_path):
    half = in_bfloat16(model := models.save(models.qwen3(), tmp_path))
    steps = checkpoints.quantise_cache(model, tmp_path)
    run = runs.served(tmp_path, REQUESTS, quantization="ascend", kv_cache_dtype="int8")
    capacity.assert_fit_agrees(tmp_path, run)
    runs.assert_findings(run.output)

    def rounding(result):
        return scores(half, result, past_key_values=Int8Cache(steps))

    assert_explained(model, rounding, run.results)


def test_sparse_deepseek_with_an_int8_cache(tmp_path):
    """The plug-in packs the rows itself, with scales for each token."""
    model = models.save(models.deepseek_sparse(), tmp_path)
    trace = tmp_path / "trace.json"
    run = runs.served(tmp_path, kv_cache_dtype="int8", flags=[f"--trace={trace}"])
    capacity.assert_fit_agrees(tmp_path, run)
    runs.assert_findings(run.output)
    runs.assert_logprobs(model, run.results)
    assert all(x in trace.read_text() for x in ("KvQuantSparseFlashAttention", "DynamicBlockQuant"))
