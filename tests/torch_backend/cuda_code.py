"""A program for CUDA, under `transfer_to_npu`. That changes PyTorch, so it runs apart."""

import inspect
import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import sim_npu

device = sim_npu.torch_backend.install(sanitize="strict", devices=2)
from torch_npu.contrib import transfer_to_npu  # noqa: E402, F401

x = torch.ones(2, 2).cuda()


def tensors():
    for name in "cuda:1", torch.device("cuda", 1):
        made = [
            *(f(4, device=name) for f in (torch.hann_window, torch.randperm, torch.fft.fftfreq)),
            *(x.new_tensor([1], device=name), x.new_empty_strided([1], [1], device=name)),
            *(torch.logspace(0, 1, 2, device=name), torch.as_tensor([1], device=name)),
            *(x.to(name), x.to(device=name), x.cuda(name), torch.nn.PReLU().to(name).weight),
            torch.nn.PReLU(device="meta").to_empty(device=name).weight,
            torch.rand(1, device=name, generator=torch.Generator(name)),
        ]
        assert {each.device for each in made} == {torch.device("npu", 1)}
    assert x.is_cuda and not x.cpu().is_cuda and torch.cuda.LongTensor([1]).is_npu
    assert isinstance(torch.Generator(device="cuda"), torch.Generator)
    torch.set_default_device("cuda")
    assert torch.ones(1).is_npu
    torch.set_default_device(None)
    with torch.device("meta"):
        assert torch.ones(1).is_meta


def loading():
    torch.save(x, "cuda")  # A file's name is no device.
    for where, index in ("cuda", 0), (torch.device("cuda:1"), 1), ({"cuda:0": "cuda:1"}, 1):
        loaded = torch.load("cuda", where), torch.load("cuda", map_location=where)
        assert {each.device for each in loaded} == {torch.device("npu", index)}
    (batch,) = torch.utils.data.DataLoader([1, 2], 2, pin_memory=True, pin_memory_device="cuda")
    assert batch.is_pinned()


def mixed_precision():
    from torch.cuda.amp import GradScaler, autocast

    for context in torch.autocast("cuda"), torch.amp.autocast(device_type="cuda"), autocast():
        with context:
            assert (x @ x).dtype == torch.half
    for scaler in GradScaler(), torch.amp.GradScaler("cuda"), torch.amp.GradScaler():
        weight = torch.ones(1, device="cuda", requires_grad=True)
        scaler.scale(weight.sum()).backward()
        assert weight.grad.item() == 2**16
        scaler.step(torch.optim.SGD([weight], 0.5))
        assert weight.item() == 0.5


def modules():
    from torch.cuda.memory import memory_allocated
    from torch.cuda.random import initial_seed

    torch.manual_seed(3)
    assert (memory_allocated(), initial_seed()) == (torch.npu.memory_allocated(), 3)
    with torch.cuda.device("cuda:1"), torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch.npu.current_stream(1) == stream
    with pytest.raises(ValueError, match="npu device"):
        torch.cuda.set_device("cpu")
    assert torch.cuda.is_bf16_supported(including_emulation=False)
    os.environ["TORCH_NPU_DEVICE_CAPABILITY"] = "8.0"
    assert torch.cuda.get_device_capability() == (8, 0)
    del os.environ["TORCH_NPU_DEVICE_CAPABILITY"]
    assert torch.device("cuda").type == "cuda" and torch.cuda.CUDAGraph is not torch.npu.NPUGraph


def groups():
    assert dist.is_nccl_available()
    first = torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=first)
    assert {dist.get_backend(), dist.get_backend(dist.new_group(backend="NCCL"))} == {"hccl"}
    assert dist.get_backend(dist.new_group([0], None, "cuda:nccl")) == "npu:hccl"
    dist.all_reduce(torch.ones(1), group=dist.new_group(backend="cpu:gloo,cuda:nccl"))
    assert dist.device_mesh.init_device_mesh("cuda", (1,)).device_type == "npu"
    layer = torch.nn.Linear(2, 1).cuda()
    model = torch.nn.parallel.DistributedDataParallel(layer, ["cuda:0"], output_device="cuda:0")
    model(x.cpu()).sum().backward()
    assert layer.bias.grad.item() == 2
    dist.destroy_process_group()


def profiler():
    kinds = torch.profiler.ProfilerActivity
    steps = torch.profiler.schedule(wait=0, warmup=1, active=1)
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA], schedule=steps) as profile:
        profile.step()
        x @ x
    profile.export_chrome_trace("trace.json")
    assert "aten::mm" in json.dumps(json.loads(Path("trace.json").read_text()))
    assert not device.findings


def compiling():
    def step(x):
        with torch.autocast("cuda"):
            y = x.to("cuda") @ torch.ones(2, 2, device="cuda")
        return y + x.new_zeros(1, device="cuda", dtype=y.dtype) + torch.arange(2, device="cuda")

    torch.testing.assert_close(torch.compile(step, backend="npu", fullgraph=True)(x), step(x))
    assert torch.cuda.get_device_properties(0).name == torch.npu.get_device_name()
    with pytest.raises(Exception, match='pass backend="aot_eager"'):
        torch.compile(lambda x: x + 1)(x)


def findings():
    y = torch.ones(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(sim_npu.SanitizerError) as error:
        line = inspect.currentframe().f_lineno + 1
        y.to("cuda", torch.half)
    assert f"{__file__}:{line}" in str(error.value) and "transfer_to_npu" not in str(error.value)


for case in tensors, loading, mixed_precision, modules, groups, profiler, compiling, findings:
    case()
print("passed")
