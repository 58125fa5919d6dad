"""PyTorch stays itself once the stand-in is installed, and copies wait no longer than they must."""

import gc
import pickle
import weakref

import pytest
from helpers import found

import sim_npu as npu

torch = pytest.importorskip("torch")
npu.torch_backend.install()

from sim_npu.torch_backend.tensors import memory  # noqa: E402


@pytest.mark.parametrize("place", ["meta", "npu"])
def test_factories_follow_the_default_device(place):
    with torch.device(place):
        made = [torch.zeros(2), torch.tensor([1]) + 1, torch.nn.Linear(2, 2).weight]
    assert {tensor.device.type for tensor in made} == {place}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_factories_can_be_scripted_and_pickled():
    def count(x):
        return torch.ones_like(x) + torch.arange(2) + torch.tensor([1, 2]) + x.new_zeros(2)

    assert torch.jit.script(count)(torch.zeros(2)).tolist() == [2, 4]
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros


def test_to_keeps_its_copy_flag():
    x = torch.ones(2, device="npu")
    assert x.to(x.dtype, True) is x
    for twin in (x.to(x.dtype, False, True), x.to(x, True, True), x.to("npu", x.dtype, True, True)):
        assert twin.data_ptr() != x.data_ptr()


def test_pinned_copies_between_a_replay_and_its_update_keep_their_order():
    x, graph, event = torch.ones(2, device="npu"), torch.npu.NPUGraph(), torch.npu.ExternalEvent()
    with torch.npu.graph(graph):
        event.wait()
        y = x * 10
    graph.replay()
    host = torch.full((2,), 5.0).pin_memory()
    x.copy_(host, non_blocking=True)  # The replay has yet to read the old values.
    result = y.to("cpu", torch.half, non_blocking=True)
    with found("stream.hang"):
        y.cpu()
    event.record(torch.npu.Stream())
    torch.npu.synchronize()
    assert (result.tolist(), x.tolist()) == ([10, 10], [5, 5])
    assert result.is_pinned() and result.dtype == torch.half


@pytest.mark.parametrize("values", [2.0, [2.0]])
def test_a_blocking_copy_orders_its_stream_before_other_streams(values):
    x = torch.ones(1, device="npu")
    y = torch.tensor(values).npu()
    with torch.npu.stream(torch.npu.Stream()):
        assert (x + y).item() == 3


def test_lazily_conjugated_and_negated_views():
    z = torch.tensor([1 + 2j]).npu().conj()
    assert (z.cpu().item(), z.imag.cpu().item(), (z.imag + 1).item()) == (1 - 2j, -2, -1)


def test_an_operator_leaves_no_cycle_that_holds_host_memory():
    x = torch.ones(2, device="npu")
    host = weakref.ref(memory.allocation(x).host)
    gc.disable()
    try:
        x.cumsum(0)
        del x
        assert host() is None
    finally:
        gc.enable()


def test_memory_queries_through_the_accelerator_api():
    x = torch.empty(1024, device="npu")
    torch.accelerator.empty_cache()
    assert torch.accelerator.synchronize is not torch.npu.synchronize  # For torch.compile.
    assert torch.accelerator.memory_allocated() == x.nbytes + 512
    assert torch.npu.memory_stats()["allocated_bytes.all.peak"] == x.nbytes + 512
