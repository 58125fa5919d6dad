"""transformers' Trainer, accelerate and PEFT on a small random Qwen3, against the CPU."""

import functools
import os
import tempfile
from typing import NamedTuple

import pytest
import torch
from clients.forks import alone, on_ranks

import sim_npu


class Trained(NamedTuple):
    device: str
    losses: list
    norms: list
    """Of the gradients."""
    evaluation: float
    tokens: list
    scale: float | None


def train(folder=None, *, lora=False, dropout=0.0, attention="sdpa", resume=None, **arguments):
    """Four steps over four padded rows, then an evaluation and greedy generation."""
    import peft
    import transformers

    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        head_dim=32,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        attention_dropout=dropout,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    if lora:
        adapter = {"r": 4, "target_modules": "all-linear", "lora_dropout": dropout}
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **adapter))
    text, masks = (
        torch.randint(64, (4, 16)),
        torch.arange(16) < torch.tensor([[16], [13], [9], [8]]),
    )
    rows = [
        {"input_ids": ids, "labels": ids.masked_fill(~mask, -100), "attention_mask": mask.long()}
        for ids, mask in zip(text, masks, strict=True)
    ]
    settings = {"max_steps": 4, "per_device_train_batch_size": 4, "logging_steps": 1}
    settings |= {"learning_rate": 1e-2 if lora else 1e-3, "weight_decay": 0.1}
    settings |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as unused:
        arguments = transformers.TrainingArguments(folder or unused, **settings | arguments)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train(resume_from_checkpoint=resume)
        evaluation = trainer.evaluate()["eval_loss"]
    tokens = model.generate(input_ids=text[:2, :4].to(model.device), max_new_tokens=3)
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    losses, norms = ([step[name] for step in steps] for name in ("loss", "grad_norm"))
    scale = (scaler := trainer.accelerator.scaler) and scaler.get_scale()
    return Trained(str(model.device), losses, norms, evaluation, tokens.tolist(), scale)


@functools.cache
def on_cpu(lora):
    """In float32, with PyTorch's plain AdamW."""
    trained = alone(train, lora=lora, use_cpu=True, optim="adamw_torch")
    assert trained.device == "cpu" and trained.evaluation < trained.losses[0] - 0.5
    return trained


def check(trained, lora, tolerance, rank=0):
    expected = on_cpu(lora)
    assert trained.device == f"npu:{rank}"
    assert trained.losses == pytest.approx(expected.losses, abs=tolerance)
    assert trained.norms == pytest.approx(expected.norms, rel=tolerance)
    assert trained.evaluation == pytest.approx(expected.evaluation, abs=tolerance)
    assert tolerance > 1e-4 or trained.tokens == expected.tokens


MEASURED = {"skip_memory_metrics": False, "torch_empty_cache_steps": 2}
ACCUMULATED = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
FLASH = {"attention": "flash_attention_2", "gradient_checkpointing": True}
CASES = {
    "float32": (True, {"optim": "adamw_torch_fused", **MEASURED}, 1e-4),
    "npu-fused": (False, {"optim": "adamw_torch_npu_fused", **ACCUMULATED}, 1e-4),
    "fp16": (True, {"optim": "adamw_torch", "fp16": True}, 0.01),
    "bf16-flash-attention": (True, {"bf16": True, **FLASH}, 0.03),
}


@pytest.mark.parametrize("case", CASES)
def test_training_evaluation_and_generation_agree_with_the_cpu(case):
    lora, arguments, tolerance = CASES[case]
    trained = alone(train, lora=lora, **arguments)
    check(trained, lora, tolerance)
    assert trained.scale == (2**16 if "fp16" in arguments else None)


def test_two_devices_share_a_batch():
    for rank, trained in enumerate(on_ranks(2, train, per_device_train_batch_size=2)):
        check(trained, False, 1e-4, rank)


def test_a_trainer_runs_on_deepspeed():
    zero = {"stage": 3, "reduce_bucket_size": 4096, "stage3_param_persistence_threshold": 0}
    automatic = ("train_micro_batch_size_per_gpu", "gradient_clipping")
    config = {"zero_optimization": zero} | dict.fromkeys(automatic, "auto")
    ranks = on_ranks(2, train, per_device_train_batch_size=2, deepspeed=config)
    for rank, trained in enumerate(ranks):
        check(trained, False, 1e-4, rank)


def test_a_resumed_run_with_dropout_repeats_the_whole_one(tmp_path):
    """Only one recomputes its activations, which must draw the same numbers again."""
    arguments = {"dropout": 0.3, "fp16": True, "optim": "adamw_torch_npu_fused"}
    whole = alone(train, tmp_path, save_strategy="steps", save_steps=2, **arguments)
    saved = str(tmp_path / "checkpoint-2")
    assert alone(train, resume=saved, gradient_checkpointing=True, **arguments) == whole
    assert whole.losses != pytest.approx(on_cpu(False).losses, abs=0.01)


def scale_on_shards():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    sim_npu.torch_backend.install(sanitize="strict")
    torch.npu.set_device(rank := int(os.environ["RANK"]))
    torch.distributed.init_process_group("hccl")
    weight, scaler = torch.ones(1, device="npu", requires_grad=True), ShardedGradScaler("npu")
    optimizer = torch.optim.SGD([weight], lr=0.25)
    for factor in (torch.inf if rank else 1, 1):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    return weight.item(), scaler.get_scale()


def test_every_rank_skips_a_step_that_overflows_on_one():
    """Under the strict sanitizer, since the scaler's float64 deserves no warning."""
    assert on_ranks(2, scale_on_shards) == [(0.75, 2**15)] * 2
