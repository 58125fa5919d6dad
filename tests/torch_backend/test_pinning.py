"""Pinned memory works, and PyTorch's functions stay the ones that they were."""

import copy
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import sim_npu as npu

torch = pytest.importorskip("torch")
npu.torch_backend.install()

import torch_npu  # noqa: E402

from sim_npu.torch_backend.internals import pinning  # noqa: E402

FACTORIES = {
    "empty": lambda **how: torch.empty(3, **how),
    "empty_strided": lambda **how: torch.empty_strided((3,), (2,), **how),
    "zeros": lambda **how: torch.zeros(3, **how),
    "full": lambda **how: torch.full((3,), 2, **how),
    "tensor": lambda **how: torch.tensor([1, 2, 3], **how),
    "arange": lambda **how: torch.arange(3, **how),
    "randn": lambda **how: torch.randn(3, **how),
    "hann_window": lambda **how: torch.hann_window(3, **how),
    "new_ones": lambda **how: torch.ones(1).new_ones(3, **how),
    "zeros_like": lambda **how: torch.zeros_like(torch.ones(3).npu(), device="cpu", **how),
}


@pytest.mark.parametrize("make", FACTORIES.values(), ids=FACTORIES)
def test_every_factory_pins_on_request_in_any_thread(make):
    with ThreadPoolExecutor(1) as pool:
        pinned = pool.submit(make, pin_memory=True).result()
    assert pinned.is_pinned() and pinned[1:].is_pinned() and pinned.pin_memory() is pinned
    assert not make().is_pinned() and not pinned.clone().is_pinned()


def test_only_host_memory_is_pinned():
    x = torch.arange(3.0)
    assert x.pin_memory().tolist() == [0, 1, 2] and not x.is_pinned()
    assert not torch.from_numpy(x.numpy()).is_pinned() and not x.npu().is_pinned()
    assert x.npu().to("cpu", non_blocking=True).is_pinned() and not x.npu().cpu().is_pinned()
    with pytest.raises(RuntimeError, match="only dense CPU tensors can be pinned"):
        x.npu().pin_memory()


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_pinning_under_torch_compile():
    @torch.compile(backend="eager")
    def stage(x):
        return x.is_pinned(), torch.zeros(3, pin_memory=True).copy_(x + 1), (x + 1).pin_memory()

    was_pinned, *staged = stage(torch.ones(3).pin_memory())
    assert was_pinned and all(each.is_pinned() and each.tolist() == [2, 2, 2] for each in staged)


def test_a_search_finds_pinned_storages_even_if_frozen():
    pinned, plain = torch.zeros(3, pin_memory=True), torch.zeros(3)
    gc.freeze()
    addresses = [each.data_ptr() for each in pinning.storages(search=True)]
    assert pinned.data_ptr() in addresses and plain.data_ptr() not in addresses


def test_a_subclass_can_be_called():
    class Tagged(torch.Tensor):
        pass

    assert type(Tagged([1.0, 2.0])) is Tagged


def test_a_deep_copy_keeps_the_format_and_the_sharing_of_views():
    weight = torch_npu.npu_format_cast(
        torch.arange(4.0).npu().view(4, 1), torch_npu.Format.FRACTAL_NZ
    )
    twin, tail = copy.deepcopy([weight, weight[2:]])
    tail.zero_()
    assert (weight[:, 0].tolist(), twin[:, 0].tolist()) == ([0, 1, 2, 3], [0, 1, 0, 0])
    assert torch_npu.get_npu_format(twin) == torch_npu.Format.FRACTAL_NZ


def test_record_stream_is_accepted():
    assert torch.ones(1).npu().record_stream(torch.npu.Stream()) is None


def test_install_replaces_no_function_or_tensor_method():
    script = """
import inspect, sim_npu, torch
from torch import zeros
def members():
    return {
        (owner, name): inspect.getattr_static(owner, name)
        for owner in (torch, torch.Tensor) for name in dir(owner)
    }
before = members()
sim_npu.torch_backend.install()
after = members()
print([key[1] for key, old in before.items() if after[key] is not old and inspect.isroutine(old)])
print(zeros(2, pin_memory=True).is_pinned())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[]\nTrue\n", done.stderr


def test_a_module_is_offloaded_without_waiting():
    module = torch.nn.Linear(2, 2).npu()
    want = module.weight.detach().cpu()
    module.to("cpu", non_blocking=True)
    pending = want.npu().to("cpu", non_blocking=True)
    torch.nn.Parameter(pending.requires_grad_(False))
    back = pending.npu(non_blocking=True)
    torch.npu.synchronize()
    assert torch.equal(module.weight, want) and torch.equal(back.cpu(), want)
