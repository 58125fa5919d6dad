"""Two adapters and the base model in one batch, each against `transformers` with it merged in."""

import copy
import json

import torch
from safetensors.torch import save_file

from tests.engine import models, runs

pytestmark = runs.needs_newer

ALPHA = 8


def adapted(model, folder, rank, targets):
    """Saves a random adapter, and returns a copy of the model that has it merged in."""
    model, weights = copy.deepcopy(model).requires_grad_(False), {}
    for name, layer in model.named_modules():
        if name.endswith(targets):
            shapes = (rank, layer.in_features), (layer.out_features, rank)
            a, b = ((0.1 * torch.randn(shape)).bfloat16() for shape in shapes)
            layer.weight += ALPHA / rank * b.float() @ a.float()
            stem = f"base_model.model.{name}"
            weights |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": ALPHA, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model


def test_each_request_gets_its_own_adapter(tmp_path):
    base = models.save(models.qwen3(), tmp_path)
    first = adapted(base, tmp_path / "1", 8, ("q_proj", "v_proj", "o_proj", "up_proj"))
    second = adapted(base, tmp_path / "2", 16, ("k_proj", "v_proj", "gate_proj", "down_proj"))
    requests = [runs.request(2), runs.request(70), runs.request(200)]
    for number, request in enumerate(requests[::2], 1):
        request["adapter"] = [str(number), number, str(tmp_path / str(number))]
    run = runs.served(tmp_path, requests, enable_lora=True, max_loras=2, max_lora_rank=16)
    runs.assert_findings(run.output)
    for model, result in zip((first, base, second), run.results, strict=True):
        runs.assert_greedy(model, [result])
        runs.assert_logprobs(model, [result])
        assert model is base or models.regret(base, result).max() > 1
