"""DeepSpeed's NPU accelerator with ZeRO, against plain PyTorch on the CPU."""

import copy
import ctypes
import shutil
import subprocess

import pytest
import torch
from clients.forks import alone, on_ranks
from torch import nn

STEPS, CLIPPING = 4, 0.2
ADAM = {"lr": 1e-2, "weight_decay": 0.1, "eps": 1e-3}
"""With so large an epsilon, a gradient of the wrong size changes the update."""
FUSED = {"optimizer": {"type": "AdamW", "params": ADAM}}
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8}}


def problem(seed=0):
    torch.manual_seed(0)
    data = torch.randn(2, 8, 16)
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)), *data


def zero(stage, **options):
    sizes = {"reduce_bucket_size": 256, "allgather_bucket_size": 256}
    if stage == 3:
        sizes |= {"stage3_param_persistence_threshold": 0}
    return {"zero_optimization": {"stage": stage, **sizes, **options}}


def start(config, seed=0):
    import deepspeed

    model = problem(seed)[0]
    given = {"optimizer": torch.optim.AdamW(model.parameters(), **ADAM)}
    if "optimizer" in config:
        given = {"model_parameters": model.parameters()}
    config = {"train_batch_size": 8, "gradient_clipping": CLIPPING} | copy.deepcopy(config)
    return deepspeed.initialize(model=model, config=config, **given)[0]


def step(engine, factor=1):
    """The loss of this rank's share of the batch."""
    x, y = (each.chunk(engine.world_size)[engine.global_rank].npu() for each in problem()[1:])
    loss = nn.functional.mse_loss(engine(x.to(next(engine.parameters()).dtype)).float(), y)
    engine.backward(loss * factor)
    engine.step()
    return loss.item()


def train(config, folder):
    """Halfway, an engine with other weights goes on from a checkpoint. fp16 overflows once."""
    engine = start(config)
    assert engine.device == torch.device("npu", engine.global_rank)
    if "fp16" in config:
        step(engine, 1e9)
        assert engine.skipped_steps == 1
    losses = [step(engine) for _ in range(STEPS // 2)]
    engine.save_checkpoint(folder)
    engine = start(config, seed=1)
    engine.load_checkpoint(folder)
    return losses + [step(engine) for _ in range(STEPS // 2)]


def train_each(cases, folder):
    return {name: train(config, folder / name) for name, (config, _) in cases.items()}


def on_cpu(ranks):
    """Each rank's losses."""
    model, x, y = problem()
    optimizer, losses = torch.optim.AdamW(model.parameters(), **ADAM), []
    for _ in range(STEPS):
        shares = (model(x) - y).square().view(ranks, -1).mean(1)
        shares.mean().backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), CLIPPING) > CLIPPING
        optimizer.step()
        optimizer.zero_grad()
        losses.append(shares.detach())
    return torch.stack(losses, 1).tolist()


HOST = {"device": "cpu", "pin_memory": True}
OFFLOADED = zero(3, offload_optimizer=HOST, offload_param=HOST)
CASES = {
    1: {
        "fused-adam": (FUSED, 1e-5),
        "zero2-fp16": (zero(2) | FP16, 2e-3),
        "zero3-bf16-offloaded": (OFFLOADED | BF16 | {"zero_force_ds_cpu_optimizer": False}, 0.01),
    },
    2: {
        "zero1": (zero(1), 1e-5),
        "zero2-bf16": (zero(2, overlap_comm=True) | BF16, 0.01),
        "zero3-fp16": (zero(3) | FUSED | FP16, 2e-3),
    },
}
"""For each number of ranks, configurations and the tolerances of their losses."""


@pytest.mark.parametrize("ranks", CASES)
def test_each_stage_agrees_with_the_cpu_through_a_checkpoint(ranks, tmp_path):
    results = on_ranks(ranks, train_each, CASES[ranks], tmp_path)
    for losses, expected in zip(results, on_cpu(ranks), strict=True):
        for name, (_, tolerance) in CASES[ranks].items():
            assert losses[name] == pytest.approx(expected, abs=tolerance), name


def linker_flags():
    from deepspeed.ops.op_builder.npu import CPUAdamBuilder

    return CPUAdamBuilder().extra_ldflags()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_its_optimizer_for_the_cpu_finds_the_libraries_that_it_links(tmp_path):
    """The optimizer itself takes a minute to compile."""
    (source := tmp_path / "library.c").write_text("int answer(void) { return 42; }")
    library, flags = source.with_suffix(".so"), alone(linker_flags)
    subprocess.run(["cc", "-shared", "-fPIC", source, *flags, "-o", library], check=True)
    assert "-ltorch_npu" in flags and ctypes.CDLL(library).answer() == 42
